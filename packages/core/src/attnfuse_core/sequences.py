"""Moves tensors between any layout and zero-padded [B, H, S, D]."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core.call import Tensors
from attnfuse_core.layout import as_bhsd, from_bhsd
from attnfuse_core.problem import Problem


class Indices(NamedTuple):
    """Which of a call's scores are in hand: a vector along each axis of [B, Hq, Sq, Skv].

    Each tensor must hold just these along its axes, unless it is packed or paged.
    """

    batch: Tensor
    heads: Tensor
    queries: Tensor
    keys: Tensor  # rising, and in whole draws of dropout but for the last

    @classmethod
    def of(cls, problem: Problem) -> "Indices":
        """All of them."""
        sizes = (problem.batch, problem.q_heads, problem.q_len, problem.kv_len)
        return cls(*[torch.arange(size, device=problem.device) for size in sizes])


@dataclass(frozen=True)
class Sequences:
    """Where the tokens of one side, queries or keys, lie."""

    layout: str
    lengths: Tensor  # [B, 1]
    positions: Tensor  # [S]
    is_padded: bool  # whether some position may lie past its length
    starts: Tensor | None  # [B, 1], if packed
    tokens: int  # the extent of the token axis, if packed
    page_table: Tensor | None

    @property
    def real(self) -> Tensor:
        """[B, S]: True at a token, False in the padding."""
        return self.positions < self.lengths

    def pad(self, x: Tensor) -> Tensor:
        """x as [B, H, S, D], with zeros in the padding whatever was there, NaN included."""
        if self.page_table is not None:
            page_size = x.shape[2]
            pages = self.page_table[:, self.positions // page_size].long()
            pages = pages.where(self.real, x.shape[0])
            return _with_spare(x)[pages, :, self.positions % page_size].transpose(1, 2)
        if self.starts is None:
            return self._filled(as_bhsd(x, self.layout), 0)
        return _with_spare(x)[self._rows(self.starts)].transpose(1, 2)

    def unpad(self, x: Tensor, fill: float = 0) -> Tensor:
        """The inverse of `pad`. Whatever belongs to no sequence becomes `fill`."""
        if self.starts is None:
            return from_bhsd(self._filled(x, fill), self.layout)
        with_spare = x.new_full((self.tokens + 1, x.shape[1], x.shape[3]), fill)
        with_spare[self._rows(self.starts)] = x.transpose(1, 2)
        return with_spare[:-1]

    def pad_lse(self, lse: Tensor) -> Tensor:
        """[B, H, S, 1], from the shape that `lse` has in this layout."""
        columns = lse[..., None] if self.starts is None else lse[None, ..., None]
        return self.pad(from_bhsd(columns, self.layout))

    def unpad_lse(self, lse: Tensor) -> Tensor:
        """The inverse of `pad_lse`."""
        rows = as_bhsd(self.unpad(lse, -torch.inf), self.layout)[..., 0]
        return rows if self.starts is None else rows[0]

    def _filled(self, x: Tensor, fill: float) -> Tensor:
        return x.where(self.real[:, None, :, None], fill) if self.is_padded else x

    def _rows(self, starts: Tensor) -> Tensor:
        """[B, S] indices into packed tokens. Padding points at one spare row past the end."""
        return (starts + self.positions).where(self.real, self.tokens)


def sequences_of(
    problem: Problem, tensors: Tensors, indices: Indices | None = None
) -> list[Sequences]:
    """The call's queries, and its keys."""
    sides = []
    for x, longest, lens, offsets, table, axis in (
        (tensors.q, problem.q_len, tensors.q_lens, tensors.cu_seqlens_q, None, 2),
        (tensors.k, problem.kv_len, tensors.kv_lens, tensors.cu_seqlens_kv, tensors.page_table, 3),
    ):
        is_padded = lens is not None or offsets is not None
        if lens is None and offsets is not None:
            lens = offsets.diff()
        if lens is None:
            lens = torch.full((problem.batch,), longest, device=x.device)
        starts = None if offsets is None else offsets[:-1, None]
        positions = torch.arange(longest, device=x.device) if indices is None else indices[axis]
        fields = lens[:, None], positions, is_padded, starts, x.shape[0], table
        sides.append(Sequences(problem.layout, *fields))
    return sides


def _with_spare(x: Tensor) -> Tensor:
    """x with one more row, of zeros."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
