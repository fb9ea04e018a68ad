"""Turns a `score_mod` into a program, by calling it with stand-ins that note what is done to them.

That is plain Python, which Dynamo can trace in turn. It can't trace torch's own tracers, and they
would take milliseconds for each call.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, ScoreMod, Tensors, UnsupportedError
from attnfuse_core.layout import out_dtype
from attnfuse_ops.masks.torch_private import (
    allow_modes_in_checkpoint,
    have_dynamo_dispatch_everything,
    is_dynamo_imported,
)
from attnfuse_ops.masks.tracing.stand_in import StandIn, Tracing, value_of
from attnfuse_ops.masks.tracing.trace import Trace, Untraceable
from attnfuse_ops.masks.tracing.value import FLOAT, INT, Value
from attnfuse_ops.runtime.selection import may_fuse_programs
from attnfuse_ops.torch_private import not_traced

_INPUTS = {"score": FLOAT, "batch": INT, "head": INT, "query": INT, "key": INT}


def with_program(tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The call with a program for its `score_mod`, if there is one and a kernel would run it."""
    score_mod, q = options.score_mod, tensors.q
    if not (callable(score_mod) and isinstance(q, Tensor)):
        return tensors, options
    backend = options.backend if isinstance(options.backend, str) else None  # It is checked later.
    dtype = out_dtype(tensors, options)
    if not (torch.jit.is_tracing() or may_fuse_programs(q.device, dtype, backend)):
        return tensors, options
    try:
        if torch.compiler.is_dynamo_compiling():
            have_dynamo_dispatch_everything(StandIn)
            text, arguments = allow_modes_in_checkpoint(_traced, score_mod, q.device)
        else:
            traced = _traced_outside_dynamo if is_dynamo_imported() else _traced
            text, arguments = traced(score_mod, q.device)
    except Untraceable as stop:
        return tensors, _with_function(options, stop.args[0])
    except (TypeError, AttributeError, RuntimeError):
        # If the function itself is at fault, it raises again on real tensors.
        return tensors, _with_function(options, "code that needs real tensors")
    return tensors._replace(**arguments), options._replace(score_mod=None, score_program=text)


def _with_function(options: Options, obstacle: str) -> Options:
    if torch.jit.is_tracing():  # A function runs under `vmap`, which that tracer can't follow.
        raise UnsupportedError(
            f"torch.jit.trace can't record a score_mod that stays a function ({obstacle}): "
            "use torch.export"
        )
    return options._replace(untraced=obstacle)


def _traced(score_mod: ScoreMod, device: torch.device) -> tuple[str, dict[str, Any]]:
    trace = Trace(device)
    inputs = [StandIn.of(Value(trace, trace.add(name), dtype)) for name, dtype in _INPUTS.items()]
    with Tracing(trace):
        result = score_mod(*inputs)
    if trace.obstacle is not None or not isinstance(result, Tensor):
        raise Untraceable(trace.obstacle or "a result that is not one score")
    trace.add("result", value_of(trace, result, "a result").cast(FLOAT).position)
    return trace.text(), trace.arguments()


# After a graph break, Dynamo would compile the function for the stand-ins that it is given.
_traced_outside_dynamo = not_traced(_traced)
