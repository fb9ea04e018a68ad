"""When FlexAttention runs on its flash backend, which compiles our functions into FlashAttention 4.

That backend is experimental, and which operators it can compile shows only by trying. So the first
call of each kind runs on FlexAttention's Triton backend too, and flash serves only if they agree.
"""

import functools
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import FallbackWarning, Problem
from attnfuse_core.contents import has_values

Results = tuple[Tensor, Tensor | None]


class Kernel(NamedTuple):
    backend: str  # as `kernel_options` names it
    block_size: tuple[int, int]


DEFAULT = Kernel("AUTO", (128, 128))
# On sm100 one program takes two tiles of queries.
_FLASH = {90: Kernel("FLASH", (128, 128)), 100: Kernel("FLASH", (256, 128))}
_HEAD_DIMS = ((64, 64), (128, 128))
_DECODE_QUERIES = 32
_ROUNDINGS = 4
_AGREED: dict[Any, bool] = {}


def on_the_best_kernel(problem: Problem, run: Callable[[Kernel], Results], q: Tensor) -> Results:
    """For eager code, which can survive a kernel that fails to compile."""
    if (flash := _flash_for(problem)) is None:
        return run(DEFAULT)
    function = getattr(problem.score_mod, "__code__", type(problem.score_mod))
    kind = function, problem._replace(batch=0, q_len=0, kv_len=0, score_mod=None)
    has_agreed = _AGREED.get(kind)
    if has_agreed is False or (has_agreed is None and not has_values(q)):
        return run(DEFAULT)
    expected = None if has_agreed else run(DEFAULT)
    try:
        results = run(flash)
        if expected is not None:
            error = _ROUNDINGS * torch.finfo(q.dtype).eps
            torch.testing.assert_close(results, expected, rtol=error, atol=error, equal_nan=True)
    except (RuntimeError, AssertionError) as fault:
        _AGREED[kind] = False
        reason = str(fault).partition("\n")[0]
        message = f"FlexAttention's flash backend fails on this score_mod, so Triton runs: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return expected or run(DEFAULT)
    _AGREED[kind] = True
    return results


def _flash_for(problem: Problem) -> Kernel | None:
    """Training stays on Triton, since the comparison above could not see its gradients."""
    takes = (
        problem.dtype.itemsize == 2
        and (problem.head_dim, problem.v_head_dim) in _HEAD_DIMS
        and problem.q_len > _DECODE_QUERIES
        and not problem.training
    )
    return _FLASH.get(problem.gpu.arch) if takes and problem.gpu and is_installed() else None


@functools.cache
def is_installed() -> bool:
    return any(metadata.distributions(name="flash-attn-4"))
