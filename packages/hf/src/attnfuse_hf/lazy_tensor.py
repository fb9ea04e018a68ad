"""A stand-in for a tensor that a model only carries to attention, as most models do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class LazyTensor:
    """Stands for a tensor of four axes, and builds it when touched.

    It is no subclass of Tensor, so that `generate` leaves it alone and Dynamo can trace its making.
    """

    ndim = 4

    def __init__(
        self,
        build: Callable[[], Tensor],
        sizes: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.build, self.sizes, self.dtype, self.device = build, sizes, dtype, device
        self.built: Tensor | None = None

    def tensor(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    def is_touched(self) -> bool:
        """If so, the model may have written to it, and only the tensor can be trusted."""
        return self.built is not None

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.sizes[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "LazyTensor | Tensor":
        """A model that may be spread over devices moves what its layers share, at every layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.is_touched() or like.dtype != self.dtype or kwargs.get("copy"):
            return self.tensor().to(*args, **kwargs)
        return self if like.device == self.device else self._moved(like.device)

    def _moved(self, device: torch.device) -> "LazyTensor | Tensor":
        return self.tensor().to(device)

    def __getitem__(self, index: Any) -> "LazyTensor | Tensor":
        return self.tensor()[_tensors(index)]

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not build anything.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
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


def _tensors(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_tensors(item) for item in x])
    return x.tensor() if isinstance(x, LazyTensor) else x


def _operator(name: str) -> Callable[..., Any]:
    return lambda lazy, *args: getattr(lazy.tensor(), name)(*_tensors(args))


# Python looks for these on the class, and never asks `__getattr__`.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _name in (
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "matmul", "rmatmul"),
    *("bool", "float", "len", "iter", "contains", "setitem", "array", "reduce_ex"),
):
    setattr(LazyTensor, f"__{_name}__", _operator(f"__{_name}__"))
