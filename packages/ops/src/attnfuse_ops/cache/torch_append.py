"""Appends with torch's operators, which works on any device and can be traced."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Tensors, as_bhsd, from_bhsd
from attnfuse_core.contents import is_readable
from attnfuse_ops.cache import window
from attnfuse_ops.cache.pages import Claim
from attnfuse_ops.cache.storage import encoded
from attnfuse_ops.cache.store import Store, pages_for
from attnfuse_ops.cache.writes import Writes, write_together


class TorchAppend(NamedTuple):
    """An `attnfuse_core.bookkeeping.Append`, which placement.py makes."""

    store: Store
    new: Tensors
    layout: str
    rows: Tensor  # the cache's sequences that the step extends
    ends: Tensor
    # Each new token's sequence, its page, and its slot there. They index [B, S], or [T] if packed.
    owners: Tensor
    pages: Tensor
    offsets: Tensor
    claim: Claim | None
    key_centers: Tensor | None
    longest: int | None
    is_even: bool
    can_clear: bool = False

    def page_table(self, span: int) -> Tensor:
        store, claim = self.store, self.claim
        if claim is None:
            return self.rows[:, None]
        missing = pages_for(span, store.page_size) - claim.table.shape[1]
        table = torch.nn.functional.pad(claim.table, (0, missing)) if missing else claim.table
        if is_readable(table) and table.numel():  # A GPU's kernels clamp page numbers.
            lowest, highest = map(int, table.aminmax())
            if lowest < 0 or highest > store.last_page:
                raise ValueError(f"the cache's table must name its own pages, got {table}")
        return table

    def write(self, clear: bool) -> None:
        store, claim, centers = self.store, self.claim, self.key_centers
        if not len(self.rows):
            return
        k, v = self.new.k, self.new.v
        if self.layout != "thd":
            k, v = [from_bhsd(as_bhsd(x, self.layout), "bshd") for x in (k, v)]
        if centers is not None and store.key_centers is not None:
            store.key_centers[self.rows] = centers  # An empty sequence's center does not count yet.
            centers = centers[self.owners]
        for pool, x in zip(store.pools, encoded(store, k, v, centers), strict=True):
            if claim is not None:
                pool[claim.targets] = pool[claim.sources]
            pool[self.pages, :, self.offsets] = x

    def commit(self) -> None:
        store, rows, ends = self.store, self.rows, self.ends
        lengths = ends if store.dropped is None else ends + store.fronts[rows]
        writes: Writes = [(store.lengths, rows, lengths)]
        if self.claim is not None:
            table = self.claim.table
            if store.dropped is not None:
                gone = window.pages_to_drop(store, store.held[rows], ends)
                table = window.shifted(table, gone)
                fronts = store.fronts[rows] + gone * store.page_size
                writes.append((store.dropped, rows, store.dropped[rows].maximum(fronts)))
            writes.append((store.table, (rows, slice(table.shape[1])), table))
        write_together(writes)
