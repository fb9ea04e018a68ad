"""The checks of a call, for code that is traced instead of standing behind an op."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Problem, Tensors, check_call
from attnfuse_ops import batching, library
from attnfuse_ops.checked import describe

_INDICES = ("q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_kv", "page_table")

# Checks a call, and returns copies of its lengths, offsets and pages. Code that indexes with the
# copies can't be scheduled ahead of the check.
_checked_indices = library.define("checked_indices", "{call}", "Tensor[]")


def checked(tensors: Tensors, settings: dict[str, Any]) -> tuple[Problem, Tensors]:
    """The call's problem, and the tensors to run it on."""
    if not torch.compiler.is_compiling():
        return describe(tensors, settings), tensors
    options = Options(**settings)
    copies = _checked_indices(*tensors, **settings)
    if Problem.reads_values(tensors, options):
        raise ValueError(
            "score_mod with layout 'thd' needs max_seqlen_q and max_seqlen_kv when it is compiled"
        )
    problem = Problem.of(tensors, options, lambda device: None)
    return problem, tensors._replace(**dict(zip(_indices(tensors), copies, strict=True)))


def _indices(tensors: Tensors) -> dict[str, Tensor]:
    return {name: x for name in _INDICES if (x := getattr(tensors, name)) is not None}


def _check(*inputs: Any, **settings: Any) -> list[Tensor]:
    describe(Tensors(*inputs), settings)
    return _copies(*inputs, **settings)


def _copies(*inputs: Any, **settings: Any) -> list[Tensor]:
    tensors = Tensors(*inputs)
    check_call(tensors, Options(**settings))
    return [x.new_empty(x.shape).copy_(x) for x in _indices(tensors).values()]


library.LIBRARY.impl("checked_indices", _check, "CompositeExplicitAutograd")
library.LIBRARY.impl("checked_indices", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_checked_indices, _copies, lib=library.LIBRARY)
torch.library.register_vmap(
    _checked_indices, functools.partial(batching.loop, _checked_indices), lib=library.LIBRARY
)
