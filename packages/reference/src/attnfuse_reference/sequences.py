"""Moves tensors between any layout and the zero-padded [B, H, S, D] that the definition uses."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, as_bhsd, from_bhsd


@dataclass(frozen=True)
class Sequences:
    """Where the tokens of one side, queries or keys, lie."""

    layout: str
    lengths: Tensor  # [B, 1]
    positions: Tensor  # [S]
    starts: Tensor | None  # [B, 1], if packed
    tokens: int  # the extent of the token axis, if packed
    page_table: Tensor | None = None

    @classmethod
    def of_queries(cls, problem: Problem, tensors: Tensors) -> "Sequences":
        return cls._of(problem, problem.q_len, tensors.q, tensors.q_lens, tensors.cu_seqlens_q)

    @classmethod
    def of_keys(cls, problem: Problem, tensors: Tensors) -> "Sequences":
        keys = cls._of(problem, problem.kv_len, tensors.k, tensors.kv_lens, tensors.cu_seqlens_kv)
        return replace(keys, page_table=tensors.page_table)

    @classmethod
    def _of(
        cls, problem: Problem, longest: int, x: Tensor, lens: Tensor | None, offsets: Tensor | None
    ) -> "Sequences":
        if lens is None and offsets is not None:
            lens = offsets.diff()
        if lens is None:
            lens = torch.full((problem.batch,), longest, device=x.device)
        starts = None if offsets is None else offsets[:-1, None]
        positions = torch.arange(longest, device=x.device)
        return cls(problem.layout, lens[:, None], positions, starts, x.shape[0])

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
            return as_bhsd(x, self.layout).where(self.real[:, None, :, None], 0)
        return _with_spare(x)[self._rows(self.starts)].transpose(1, 2)

    def unpad(self, x: Tensor, fill: float = 0) -> Tensor:
        """The inverse of `pad`. Whatever belongs to no sequence becomes `fill`."""
        if self.starts is None:
            return from_bhsd(x.where(self.real[:, None, :, None], fill), self.layout)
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

    def _rows(self, starts: Tensor) -> Tensor:
        """[B, S] indices into packed tokens. Padding points at one spare row past the end."""
        return (starts + self.positions).where(self.real, self.tokens)


def _with_spare(x: Tensor) -> Tensor:
    """x with one more row, of zeros."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
