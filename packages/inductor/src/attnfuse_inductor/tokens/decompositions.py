"""How ops that have no rule are spelled in ops that have one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_inductor.builder import aten
from attnfuse_inductor.tokens import rules


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Ops that have a rule stay whole, as they run faster that way."""
    table = torch.export.default_decompositions().materialize()
    kept = aten.scaled_dot_product_attention.default
    table = {op: steps for op, steps in table.items() if op != kept and not rules.has_rule(op)}
    return table | {
        aten.full_like.default: _full_like,
        aten.empty_like.default: functools.partial(_full_like, fill_value=0),
        aten.empty.memory_format: functools.partial(_full, fill_value=0),
        aten.arange.start: _arange,
        aten.arange.start_step: _arange,
        aten.repeat.default: _repeat,
        aten.index_put.default: _index_put,
    }


def _full(size: Any, fill_value: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full(size, fill_value, dtype=dtype or torch.get_default_dtype(), device=device)


def _full_like(x: Tensor, fill_value: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """So that the result no longer seems to depend on the values of x."""
    return _full(x.shape, fill_value, dtype or x.dtype, device or x.device)


def _arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
    """The size of `arange(0.0, length)` would be a float's ceiling, and not plainly the length."""
    floats = [x for x in (start, step) if isinstance(x, float)]
    if not (floats and all(x.is_integer() for x in floats) and isinstance(end, torch.SymInt)):
        return NotImplemented
    start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    options["dtype"] = options.get("dtype") or torch.get_default_dtype()
    return torch.arange(start, end, step, **options)


def _repeat(x: Tensor, repeats: Sequence[Any]) -> Any:
    """A repeat of dims of size 1 is a broadcast."""
    sizes = [1] * (len(repeats) - x.dim()) + [*x.shape]
    if not all(a == 1 or b == 1 for a, b in zip(sizes, repeats, strict=True)):
        return NotImplemented
    return x.expand([a * b for a, b in zip(sizes, repeats, strict=True)]).clone()


def _index_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` is a `where`."""
    *skipped, mask = indices
    is_masked = mask is not None and mask.dtype == torch.bool and all(i is None for i in skipped)
    if accumulate or value.dim() or not is_masked:
        return NotImplemented
    trailing = [1] * (x.dim() - len(skipped) - mask.dim())
    return torch.where(mask.reshape(*mask.shape, *trailing), value.to(x), x)
