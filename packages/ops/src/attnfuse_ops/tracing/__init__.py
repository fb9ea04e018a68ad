"""Turns a `score_mod` into a program, by calling it with stand-ins that note what is done to them.

That is plain Python, so it takes microseconds, and Dynamo can trace it in turn.
"""

import contextlib

import torch
from torch import Tensor

from attnfuse_core import Feature, Options, ScoreMod, Tensors, Trait
from attnfuse_core.layout import out_dtype
from attnfuse_ops.backends import installed_backends
from attnfuse_ops.tracing import functions  # noqa: F401  (It teaches them to `Value`.)
from attnfuse_ops.tracing.trace import Trace, Untraceable
from attnfuse_ops.tracing.value import TupleIndices, Value

# It then fails on `~` of a stand-in, among others, in a way that nobody can catch.
_DYNAMO_STUMBLES = torch.__version__ < (2, 14)  # type: ignore[operator]


def with_program(tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The call with a program for its `score_mod`, if there is one and a kernel would run it."""
    score_mod, q = options.score_mod, tensors.q
    if not (callable(score_mod) and isinstance(q, Tensor) and _is_wanted(tensors, options)):
        return tensors, options
    try:
        text, floats, ints = _traced(score_mod, q.device)
    except Untraceable as stop:
        return tensors, options._replace(untraced=stop.args[0])
    except (TypeError, AttributeError, RuntimeError):
        # If the function itself is at fault, it raises again on real tensors.
        return tensors, options._replace(untraced="code that needs real tensors")
    tensors = tensors._replace(score_floats=floats, score_ints=ints)
    return tensors, options._replace(score_mod=None, score_program=text)


def _traced(score_mod: ScoreMod, device: torch.device) -> tuple[str, Tensor, Tensor]:
    if _DYNAMO_STUMBLES and torch.compiler.is_dynamo_compiling():
        raise Untraceable("torch.compile before torch 2.14")
    trace = Trace(device)
    score = Value(trace, trace.add("score"), torch.float32)
    indices = [Value(trace, trace.add(x), torch.int64) for x in ("batch", "head", "query", "key")]
    with TupleIndices() if torch.compiler.is_dynamo_compiling() else contextlib.nullcontext():
        result = score_mod(score, *indices)  # type: ignore[arg-type]
    if not isinstance(result, (Value, Tensor)):
        raise Untraceable("a result that is not one score")
    trace.add("result", score.like(result).float().position)
    floats, ints = trace.pools()
    return trace.text(), floats, ints


def _is_wanted(tensors: Tensors, options: Options) -> bool:
    words = options.backend.split(",") if isinstance(options.backend, str) else []
    named = [word for word in words if not word.startswith("-")]
    for name, backend in installed_backends().items():
        support = backend.SUPPORT
        if (
            Feature.SCORE_PROGRAM in support.features
            and Trait.QUADRATIC not in support.traits
            and (name in named or not named)
            and f"-{name}" not in words
            and (support.device_types is None or tensors.q.device.type in support.device_types)
            and out_dtype(tensors, options) in support.dtypes
        ):
            return True
    return False
