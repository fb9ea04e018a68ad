"""The mask that a model holds: a description for attention, and a tensor for anything else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Visibility:
    """Which keys each query sees, in `attention`'s terms."""

    causal: bool
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    mask: Tensor | None = None  # [B, 1, 1, Skv], False at padding
    # How many keys a cache of fixed size holds so far; the rest of it is unused. This is `kv_len`
    # if the cache counts in a Python int, and `kv_lens`, [B], if it counts in a tensor.
    kv_len: int | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # where each sequence starts, if a row packs several


class LazyMask:
    """Stands for eager attention's additive [B, 1, Sq, Skv] mask, and builds it when touched.

    It is no subclass of Tensor, so that `generate` leaves it alone and Dynamo can trace its making.
    """

    ndim = 4

    def __init__(
        self,
        visibility: Visibility,
        build: Callable[[], Tensor],
        sizes: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        source: "LazyMask | None" = None,
    ) -> None:
        self.visibility, self.build, self.source = visibility, build, source
        self.sizes, self.dtype, self.device = sizes, dtype, device
        self.built: Tensor | None = None

    def tensor(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    def is_touched(self) -> bool:
        """If so, the model may have written to it, and `visibility` can't be trusted."""
        return self.built is not None or (self.source is not None and self.source.is_touched())

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.sizes[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """A model that is spread over devices moves its mask at every layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.is_touched() or like.dtype != self.dtype or kwargs.get("copy"):
            return self.tensor().to(*args, **kwargs)
        if like.device == self.device:
            return self
        return self._derive(lambda: self.tensor().to(like.device), self.sizes, like.device)

    def __getitem__(self, index: Any) -> "LazyMask | Tensor":
        """Layers that share keys may run on the last queries alone, which needs no square."""
        start = _first_query(index)
        seen = self.visibility
        keeps_its_diagonal = seen.align == "bottom_right" and seen.cu_seqlens is None
        if start is None or self.is_touched() or not keeps_its_diagonal:
            return self.tensor()[_tensors(index)]
        batch, heads, queries, keys = self.sizes
        queries = min(-start, queries) if start < 0 else max(queries - start, 0)
        return self._derive(
            lambda: self.tensor()[index], (batch, heads, queries, keys), self.device
        )

    def _derive(
        self, build: Callable[[], Tensor], sizes: tuple[int, ...], device: torch.device
    ) -> "LazyMask":
        return LazyMask(self.visibility, build, sizes, self.dtype, device, source=self)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not build anything.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        keywords = {name: _tensors(x) for name, x in (kwargs or {}).items()}
        return function(*_tensors(args), **keywords)


def _first_query(index: Any) -> int | None:
    """The n of `[:, :, n:]` or `[:, :, n:, :]`. None for any other index."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return None
    for axis, part in enumerate(index):
        if not isinstance(part, slice) or part.stop is not None or part.step is not None:
            return None
        if part.start is not None and (axis != 2 or not isinstance(part.start, int)):
            return None
    return index[2].start or 0


def _tensors(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_tensors(item) for item in x])
    return x.tensor() if isinstance(x, LazyMask) else x


def _operator(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.tensor(), name)(*_tensors(args))


# Python looks for these on the class, and never asks `__getattr__`.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _name in (
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "matmul", "rmatmul"),
    *("bool", "float", "len", "iter", "contains", "setitem", "array", "reduce_ex"),
):
    setattr(LazyMask, f"__{_name}__", _operator(f"__{_name}__"))
