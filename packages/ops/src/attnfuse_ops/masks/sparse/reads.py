"""Evaluates a mask program, and keeps a copy of the captured bytes that its result came from.

A later call compares just those bytes, at a cost that follows the number of scores evaluated.
Comparing all of a captured dense mask would be quadratic in the length.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core.layout import unexpanded
from attnfuse_core.sparse import OPEN_END
from attnfuse_ops._native import Snapshot
from attnfuse_ops.masks.sparse.intervals import over_tiles
from attnfuse_ops.masks.sparse.mask import one_boolean
from attnfuse_ops.masks.sparse.mask_program import MaskProgram

_LINE = 64  # Bytes are noted in cache lines.
_SMALL = 256  # A tensor with this many lines or fewer is quicker to check whole.


class Reads:
    def __init__(self, program: MaskProgram) -> None:
        self._program = program
        counts = {n: _lines_in(program.captured[n]) for n in program.read_by_element()}
        # For each large tensor, whether each of its lines has been read.
        self._lines = {
            n: torch.zeros(count, dtype=torch.bool, device="cpu")
            for n, count in counts.items()
            if count > _SMALL
        }

    def seen_in_tiles(self, *indices: Tensor) -> Tensor:
        """Evaluates the program as `over_tiles` does, and marks the cache lines that it reads."""
        owners: list[int] = []

        def with_lines(*index: Tensor) -> tuple[Tensor, list[Tensor]]:
            lines = []

            def note(number: int, index: list[Any]) -> None:
                if number in self._lines:
                    owners.append(number)
                    lines.append(_line_of(self._program.captured[number], index))

            return one_boolean(self._program.function(note)(*index)), lines

        seen, lines = over_tiles(with_lines)(*indices)
        for number, each in zip(owners, lines, strict=True):
            self._lines[number].index_fill_(0, unexpanded(each).flatten(), True)
        return seen

    def snapshots(self) -> list[Snapshot]:
        """One for each captured tensor."""
        return [
            Snapshot(x, _edges(self._lines[n]) * _LINE) if n in self._lines else whole_snapshot(x)
            for n, x in enumerate(self._program.captured)
        ]


def whole_snapshot(x: Tensor) -> Snapshot:
    return Snapshot(x, torch.tensor([0, OPEN_END**2], device="cpu"))


def _lines_in(x: Tensor) -> int:
    return _line_of(x, [-1] * x.dim()) + 1 if x.numel() else 0


def _line_of(x: Tensor, index: list[Any]) -> Any:
    terms = zip(index, x.shape, x.stride(), strict=True)
    wide = ((n.long() if isinstance(n, Tensor) else n, size, step) for n, size, step in terms)
    return sum(n % size * step for n, size, step in wide) >> (_LINE // x.itemsize).bit_length() - 1


def _edges(marks: Tensor) -> Tensor:
    """Where each run of True begins and ends."""
    outside = marks.new_zeros(1)
    return marks.diff(prepend=outside, append=outside).nonzero().flatten()
