"""Appends with torch's operators, which works on any device and can be traced."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, as_bhsd, from_bhsd
from attnfuse_core.contents import is_readable
from attnfuse_ops.cache import window
from attnfuse_ops.cache.placement import Placement
from attnfuse_ops.cache.storage import encoded, first_centers
from attnfuse_ops.cache.store import Store, block, pages_for
from attnfuse_ops.cache.writes import Writes, write_together


class TorchAppend(NamedTuple):
    """An `attnfuse_core.bookkeeping.Append`."""

    store: Store
    step: Problem
    new: Tensors
    placement: Placement
    key_centers: Tensor | None

    @classmethod
    def of(cls, store: Store, step: Problem, new: Tensors, placement: Placement) -> "TorchAppend":
        centers, begins = store.key_centers, placement.begins
        if centers is not None and placement.rows is not None:
            centers = centers[placement.rows]
        if centers is not None and begins is not None and 0 not in new.k.shape:
            first = first_centers(new, step.layout, placement.ends * begins)
            centers = first.where(begins[:, None, None], centers)
        return cls(store, step, new, placement, centers)

    @property
    def ends(self) -> Tensor:
        return self.placement.ends

    @property
    def longest(self) -> int | None:
        return self.placement.longest

    @property
    def is_even(self) -> bool:
        return isinstance(self.placement.offsets, slice)

    @property
    def can_clear(self) -> bool:
        return False

    def page_table(self, span: int) -> Tensor:
        store, rows, claim = self.store, self.placement.rows, self.placement.claim
        if store.table is None:
            if not isinstance(rows, Tensor):
                rows = torch.arange(len(self.ends), device=store.keys.device)
            return rows[:, None]
        table = store.table[:, : pages_for(span, store.page_size)]
        if claim is None:
            table = table if rows is None else table[rows]
        else:
            missing = table.shape[1] - claim.table.shape[1]
            table = torch.nn.functional.pad(claim.table, (0, missing)) if missing else claim.table
        if is_readable(table) and table.numel():  # A GPU's kernels clamp page numbers.
            lowest, highest = map(int, table.aminmax())
            if lowest < 0 or highest > store.last_page:
                raise ValueError(f"the cache's table must name its own pages, got {table}")
        return table

    def write(self, clear: bool) -> None:
        store, step, new, placement, centers = self
        if not step.batch:
            return
        if centers is not None and store.key_centers is not None:
            if placement.begins is not None:  # An empty sequence's center does not count yet.
                store.key_centers[... if placement.rows is None else placement.rows] = centers
            if step.layout == "thd":
                centers = centers[placement.owners]
            else:
                centers = from_bhsd(centers.unsqueeze(2), step.layout)
        claim = placement.claim
        for pool, x in zip(store.pools, encoded(store, new.k, new.v, centers), strict=True):
            if claim is not None and claim.copies is not None:
                sources, targets = claim.copies
                pool[targets] = pool[sources]
            _write(pool, placement, x, step.layout)

    def commit(self) -> None:
        store, placement = self.store, self.placement
        rows, claim, lengths = placement.rows, placement.claim, placement.ends
        if store.dropped is not None:
            lengths = lengths + (store.fronts if rows is None else store.fronts[rows])
        if claim is not None:
            table = claim.table
            writes: Writes = [(store.lengths, rows, lengths)]
            if store.dropped is not None:
                gone = window.pages_to_drop(store, store.held[rows], placement.ends)
                table = window.shifted(table, gone)
                fronts = store.fronts[rows] + gone * store.page_size
                writes.append((store.dropped, rows, store.dropped[rows].maximum(fronts)))
            write_together([*writes, (store.table, (rows, slice(table.shape[1])), table)])
        elif rows is None:
            store.lengths.copy_(lengths)
        else:
            store.lengths[rows] = lengths

    def promised(self) -> Tensor:
        """The pages that it writes to, although they look free until it commits."""
        claim = self.placement.claim
        return self.store.lengths[:0] if claim is None else claim.table[claim.fresh]


def _write(pool: Tensor, placement: Placement, x: Tensor, layout: str) -> None:
    pages, offsets = placement.pages, placement.offsets
    if isinstance(pages, slice) and isinstance(offsets, slice):
        block(pool, pages, offsets).copy_(as_bhsd(x, layout))
    elif layout in ("bshd", "thd"):
        pool[pages, :, offsets] = x
    else:
        pool[pages, :, offsets] = from_bhsd(as_bhsd(x, layout), "bshd")
