"""What each operation of a score program means."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core.call import Gradients, Tensors
from attnfuse_core.contents import is_readable, require
from attnfuse_core.score_analysis import CHECKS, Trained, steps_for, trained_tensors
from attnfuse_core.sequences import Indices
from attnfuse_core.symbols import certainly

# The others are torch's functions of the same name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "less": lambda a, b: (a < b).long(),
    "less_equal": lambda a, b: (a <= b).long(),
    "equal": lambda a, b: (a == b).long(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "floor_div": lambda a, b: a // b.where(b != 0, 1),
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "to_int": lambda a: a.long(),
    "to_float16": lambda a: a.half().to(a.dtype),
    "to_bfloat16": lambda a: a.bfloat16().to(a.dtype),
    "index": lambda n, size: torch.where(n < 0, n + size, n),
}
_AXES = ("batch", "head", "query", "key")


class _Selection(NamedTuple):
    """A tensor, and the indices of its first axes."""

    tensor: Tensor
    indices: tuple[Tensor, ...] = ()

    def load(self) -> Tensor:
        """An index out of bounds reads some other element. `check` says whether that matters."""
        x, indices = self
        if certainly(x.numel() == 0):
            return x.new_zeros((1, 1, 1, 1))
        if not indices:
            return x.reshape(1, 1, 1, 1)
        return x[tuple([n.clamp(0, size - 1) for n, size in zip(indices, x.shape, strict=True)])]


class Evaluation:
    """A program on [B, Hq, Sq, Skv] scores. Each value has only the axes that it varies along."""

    def __init__(self, text: str, tensors: Tensors, scores: Tensor, indices: Indices) -> None:
        assert tensors.score_floats is not None and tensors.score_ints is not None
        self.text, self.scores, self.indices = text, scores, indices
        self.floats, self.ints = tensors.score_floats, tensors.score_ints
        self.captured = tensors.captured or ()

    def result(self) -> Tensor:
        ((result,),) = self._outputs(("result",))
        return result.expand_as(self.scores)

    def slope(self) -> Tensor:
        ((slope,),) = self._outputs(("slope",))
        return slope

    def gradients(self, names: Sequence[str], grad: Tensor) -> Gradients:
        """For those of these tensors that the program reads. `grad` is that of the result."""
        found = {}
        for name, index in trained_tensors(names).items():
            x = self.floats if index is None else self.captured[index]
            total = x.new_zeros(x.numel() + 1, dtype=torch.float64)
            for places, slope in self._outputs(("scatter",), (index,)):
                parts = (grad * slope).where(grad != 0, 0).double().sum_to_size(places.shape)
                total = total.index_add(0, _within(places, x.numel()).flatten(), parts.flatten())
            found[name] = total[:-1].view(x.shape)
        return found

    def check(self, counts: Tensor) -> None:
        """Raises if a score that counts came from an index out of bounds, or a division by 0."""
        for is_bad, *index in self._outputs(CHECKS):
            is_bad = counts & (is_bad != 0)
            if not is_readable(is_bad):
                require(~is_bad, "score_mod must index within bounds, and not divide by 0", is_bad)
            elif is_bad.any():
                if not index:
                    raise ZeroDivisionError("score_mod divides an integer by 0")
                position, size = (int(x.expand_as(is_bad)[is_bad][0]) for x in index)
                raise IndexError(
                    f"score_mod's index {position} is out of bounds for an axis of size {size}"
                )

    def _outputs(self, names: tuple[str, ...], trained: Trained = ()) -> list[list[Tensor]]:
        """The operands of each step that has one of these names."""
        values: list[Any] = []
        found = []
        for name, positions, literal in steps_for(self.text, names, trained):
            operands = [values[n] for n in positions]
            if name in names:
                found.append(operands)
            values.append(None if name in names else self._value(name, operands, literal))
        return found

    def _value(self, name: str, operands: list[Any], literal: Any) -> Tensor | _Selection:
        dtype = self.scores.dtype
        if name in _AXES:
            shape = [n if x == name else 1 for x, n in zip(_AXES, self.scores.shape, strict=True)]
            return self.indices[_AXES.index(name)].view(shape)
        if name in ("real", "whole"):
            return self._constant(literal, dtype if name == "real" else torch.int64)
        if name in ("score", "to_float"):
            return operands[0].to(dtype) if operands else self.scores
        if name in ("number", "element"):
            value = _read(self.floats, *operands).to(dtype)
            return value.detach() if name == "number" else value
        if name == "integer":
            return _read(self.ints, *operands)
        if name == "tensor":
            return _Selection(self.captured[literal])
        if isinstance(part := operands[0], _Selection):
            if name == "size":
                return self._constant(part.tensor.shape[len(part.indices)], torch.int64)
            if name == "select":
                return _Selection(part.tensor, (*part.indices, operands[1]))
            return part.load().to(dtype if name == "load" else torch.int64)
        name = name.removeprefix("int_")
        return (_FUNCTIONS.get(name) or getattr(torch, name))(*operands)

    def _constant(self, x: Any, dtype: torch.dtype) -> Tensor:
        return torch.full((1, 1, 1, 1), x, dtype=dtype, device=self.scores.device)


def _read(pool: Tensor, places: Tensor) -> Tensor:
    return torch.cat([pool, pool.new_zeros(1)])[_within(places, pool.shape[0])]


def _within(places: Tensor, count: int) -> Tensor:
    """Sends a place outside `count` elements to a spare one after them."""
    return places.where((places >= 0) & (places < count), count)
