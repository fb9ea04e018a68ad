"""What each operation of a score program means."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnfuse_core.call import Tensors
from attnfuse_core.contents import is_readable, require
from attnfuse_core.definition.sequences import Indices
from attnfuse_core.score_analysis import CHECKS, steps_for

# The others are torch's functions of the same name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "less": lambda a, b: (a < b).long(),
    "less_equal": lambda a, b: (a <= b).long(),
    "equal": lambda a, b: (a == b).long(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "floor_div": lambda a, b: a // b.where(b != 0, 1),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "to_int": lambda a: a.long(),
    "index": lambda n, size: torch.where(n < 0, n + size, n),
}


class Evaluation:
    """A program on [B, Hq, Sq, Skv] scores. Each value has only the axes that it varies along."""

    def __init__(self, text: str, tensors: Tensors, scores: Tensor, indices: Indices) -> None:
        assert tensors.score_floats is not None and tensors.score_ints is not None
        self.text, self.scores, self.indices = text, scores, indices
        self.floats, self.ints = tensors.score_floats.to(scores.dtype), tensors.score_ints

    def result(self) -> Tensor:
        ((result,),) = self._outputs(("result",))
        return result.expand_as(self.scores)

    def slope(self) -> Tensor:
        ((slope,),) = self._outputs(("slope",))
        return slope

    def gradient_of_floats(self, grad: Tensor) -> Tensor:
        """`grad` is that of the result."""
        total = self.floats.new_zeros(len(self.floats) + 1, dtype=torch.float64)
        for places, slope in self._outputs(("scatter",)):
            parts = (grad * slope).where(grad != 0, 0).double().sum_to_size(places.shape)
            total = total.index_add(0, _within(places, self.floats).flatten(), parts.flatten())
        return total[:-1]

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

    def _outputs(self, names: tuple[str, ...]) -> list[list[Tensor]]:
        """The operands of each step that has one of these names."""
        values: list[Tensor] = []
        found = []
        for name, positions, literal in steps_for(self.text, names):
            operands = [values[n] for n in positions]
            if name in names:
                found.append(operands)
            values.append(self.scores if name in names else self._value(name, operands, literal))
        return found

    def _value(self, name: str, operands: list[Tensor], literal: float | None) -> Tensor:
        axes = ("batch", "head", "query", "key")
        if name in axes:
            shape = [n if x == name else 1 for x, n in zip(axes, self.scores.shape, strict=True)]
            return self.indices[axes.index(name)].view(shape)
        if literal is not None:
            return (self.floats if name == "real" else self.ints).new_full((1, 1, 1, 1), literal)
        if name in ("number", "element", "integer"):
            pool = self.ints if name == "integer" else self.floats
            value = torch.cat([pool, pool.new_zeros(1)])[_within(operands[0], pool)]
            return value.detach() if name == "number" else value
        if name in ("score", "to_float"):
            return operands[0].to(self.scores.dtype) if operands else self.scores
        name = name.removeprefix("int_")
        return (_FUNCTIONS.get(name) or getattr(torch, name))(*operands)


def _within(places: Tensor, pool: Tensor) -> Tensor:
    """Sends a place outside the pool to a spare one at its end."""
    return places.where((places >= 0) & (places < pool.shape[0]), pool.shape[0])
