"""What a cache with a window lets go of, and what it can then no longer do.

Such a cache always has pages. When a step commits, whole pages leave the front of each sequence's
table, so the table stays as narrow as the window at any length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Options, Problem, Tensors
from attnfuse_core.bookkeeping import SHORT_STEP
from attnfuse_core.contents import is_readable, require
from attnfuse_core.store import Store, pages_for


def most_tokens(reach: int, page_size: int) -> int:
    """The most that a sequence holds in a step: its `reach`, two steps, and part of a page."""
    return reach + 2 * SHORT_STEP + page_size - 1


def default_page_size(window: int) -> int:
    """For a cache with no `page_size`. Long pages read faster, and short ones waste less."""
    return min(max(1 << (window // 16).bit_length(), 16), 256)


def pages_to_drop(store: Store, starts: Tensor, ends: Tensor) -> Tensor:
    """How many pages leave as sequences grow from `starts` to `ends`. Short steps stay undoable."""
    anchors = starts.where(ends - starts <= SHORT_STEP, ends)
    return (anchors - store.reach).clamp_(min=0) // store.page_size * (ends > starts)


def shifted(table: Tensor, pages: Tensor, width: int | None = None) -> Tensor:
    """Each row without that many leading entries. Its first or last entry fills any gap."""
    columns = pages[:, None] + torch.arange(width or table.shape[1], device=pages.device)
    return table.gather(1, columns.clamp_(0, table.shape[1] - 1))


def check_call(store: Store, step: Problem, options: Options) -> None:
    if store.window is None or step.q_len == 0:
        return
    if (left := options.window_left) is None or left > store.window:
        raise ValueError(
            f"the cache has window={store.window}, and older tokens are dropped, so a call's "
            f"window must have a left bound of at most {store.window}, got {left}"
        )


def counts_from_the_start(new: Tensors, options: Options) -> bool:
    """Whether the call can tell where a key lies in its sequence, and not just how far back."""
    modifies_scores = options.score_mod is not None or options.score_program is not None
    return modifies_scores or new.has_terms() or bool(options.dropout)


class Renumbering(NamedTuple):
    """A step's lengths and page table as if nothing had been dropped.

    The first page that a sequence holds stands in for those before it, which no query sees.
    """

    lengths: Tensor
    span: int
    table: Tensor  # ready after `fill`
    held_table: Tensor
    dropped_pages: Tensor

    @classmethod
    def of(
        cls, store: Store, slots: Tensor | None, ends: Tensor, table: Tensor, limit: int
    ) -> "Renumbering":
        assert store.dropped is not None
        rows = slice(len(ends)) if slots is None else slots.clamp(0, len(store.dropped) - 1)
        lengths = ends + (fronts := store.fronts[rows])
        span = min(max([0, *lengths.tolist()]), limit) if is_readable(lengths) else limit
        whole = table.new_empty(len(table), pages_for(span, store.page_size))
        return cls(lengths, span, whole, table, fronts // store.page_size)

    def fill(self) -> None:
        if self.held_table.numel() and self.table.numel():
            self.table.copy_(shifted(self.held_table, -self.dropped_pages, self.table.shape[1]))
        else:
            self.table.zero_()


def may_look_back(store: Store, step: Problem, new: Tensors) -> bool:
    """Whether a query could need dropped tokens, as its diagonal may lie before the new ones."""
    if store.window is None or step.q_len == 0:
        return False
    alike = new.q_lens is new.kv_lens and new.cu_seqlens_q is new.cu_seqlens_kv
    return not (alike and step.q_len <= step.kv_len and step.align == "bottom_right")


def require_in_view(store: Store, rows: Tensor, diagonals: Tensor, exempt: Tensor) -> Tensor:
    """Requires that the window behind each of `diagonals`, counted in tokens held, is intact."""
    assert store.dropped is not None and store.window is not None
    dropped, positions = store.dropped[rows], store.fronts[rows] + diagonals
    rule = (
        f"the cache has dropped the tokens that window={store.window} would need at this position "
        f"(to go further back than max_rollback={store.max_rollback}, give it a greater one)"
    )
    return require((positions - dropped >= store.window) | (dropped == 0) | exempt, rule, positions)
