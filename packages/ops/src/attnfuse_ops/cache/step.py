"""One step of a cache: append the new tokens, and attend over all that the cache then holds.

A step that fails must leave the cache as it was, so it has three stages:

1. Work out where the tokens go, and prepare the attention. All checks happen here.
2. Write the tokens past the ends of their sequences, where they do not count yet, and attend.
3. Store the new lengths and pages, which makes them count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from attnfuse_core import (
    Options,
    Problem,
    Tensors,
    UnsupportedError,
    as_bhsd,
    empty_outputs,
    from_bhsd,
)
from attnfuse_core.contents import is_readable
from attnfuse_ops import score_mod, selection
from attnfuse_ops.arguments import typed
from attnfuse_ops.cache.placement import Placement, place
from attnfuse_ops.cache.store import Store, block, pages_for
from attnfuse_ops.cache.writes import write_together
from attnfuse_ops.plans import prepare, prepare_own
from attnfuse_ops.running import forward_on

_NO_TERMS: dict[str, Any] = {
    "biases": (),
    **dict.fromkeys(("mask", "sparse_queries", "sparse_keys", "sparse_runs")),
}


class Attention(NamedTuple):
    """An ordinary call, whose keys and values are the cache's as they will be after the step."""

    choice: selection.Choice
    problem: Problem
    tensors: Tensors


class Step(NamedTuple):
    store: Store
    slots: Tensor | None
    new: Tensors
    options: Options
    alone: Problem  # the new tokens, as if there were no cache
    placement: Placement
    limit: int  # No sequence may grow past this: it is all the keys that a mask or a bias spans.

    @classmethod
    def plan(
        cls,
        store: Store,
        slots: Tensor | None,
        new: Tensors,
        options: Options,
        promised: Sequence[Tensor] = (),
    ) -> "Step":
        """Raises on bad input."""
        new, options = completed(new, options)
        checked, plain = without_terms(new, options)
        if options.score_mod is None:  # Never traced, whatever another thread may be compiling.
            alone = prepare(checked, plain).problem
        else:
            alone, checked = score_mod.checked(checked, plain)
        store.check(new, alone.layout, slots)
        limit = store.max_len
        if new.has_terms():
            options = typed(new, options)
            checked = checked._replace(**{name: getattr(new, name) for name in _NO_TERMS})
            terms = new.mask, new.sparse_keys, *new.biases
            limit = min([limit, *[x.shape[-1] for x in terms if _spans_keys(x)]])
        placement = place(store, slots, alone, checked, limit, promised)
        return cls(store, slots, checked, options, alone, placement, limit)

    def attention(self) -> Attention:
        """Raises if no backend takes it."""
        store, slots, new, options, alone, placement, limit = self
        layout = alone.layout
        # Where only a GPU knows the lengths, attention is handed all the room that they might use.
        span = limit if placement.longest is None else placement.longest
        if store.table is None and slots is None and layout != "thd":
            held = slice(0, alone.batch), slice(0, span)
            k = from_bhsd(block(store.keys, *held), layout)
            v = from_bhsd(block(store.values, *held), layout)
            # Sequences that are equally long need no lengths, and more kernels take them so.
            lengths = None if placement.is_even else placement.ends
            tensors = new._replace(k=k, v=v, kv_lens=lengths)
        else:
            k, v = store[:2] if store.table is not None else [x[:, :, :-1] for x in store[:2]]
            table = _table(store, placement, span)
            tensors = new._replace(
                k=k, v=v, kv_lens=placement.ends, cu_seqlens_kv=None, page_table=table
            )
            options = options._replace(max_seqlen_kv=span)
            if layout == "thd" and options.max_seqlen_q is None:
                options = options._replace(max_seqlen_q=alone.q_len)
        if new.has_terms():
            mask, keys = [x if x is None else _narrow(x, span) for x in (new.mask, new.sparse_keys)]
            biases = [_narrow(x, span) for x in new.biases]
            tensors = tensors._replace(mask=mask, sparse_keys=keys, biases=biases)

        if options.score_mod is None:
            plan = prepare_own(tensors, options)
            return Attention(plan.choice, plan.problem, tensors)
        problem = score_mod.with_gradients(score_mod.traced_problem(tensors, options), tensors)
        if problem.training:
            raise UnsupportedError(
                "attention with a cache has no gradients, but a tensor in score_mod requires grad"
            )
        selection.announce(choice := selection.select(problem))
        return Attention(choice, problem, tensors)

    def run(self) -> tuple[Tensor, Tensor]:
        outputs = self.attend(self.write())
        self.commit()
        return outputs

    def write(self) -> Attention | None:
        """Returns the attention that is then to be run, if there is any."""
        store, new, alone, placement = self.store, self.new, self.alone, self.placement
        only_appends = alone.q_len == 0 and alone.layout != "thd" and not new.has_terms()
        attention = None if only_appends else self.attention()

        claim = placement.claim
        for pool, x in ((store.keys, new.k), (store.values, new.v)):
            if claim is not None and claim.copies is not None:
                sources, targets = claim.copies
                pool[targets] = pool[sources]
            if alone.batch:
                _write(pool, placement, x, alone.layout)
        return attention

    def attend(self, attention: Attention | None) -> tuple[Tensor, Tensor]:
        if attention is None or 0 in self.new.q.shape[:-1]:
            out, lse = empty_outputs(self.new, self.alone.layout, self.alone.dtype)
            return out, lse
        return forward_on(*attention)

    def commit(self) -> None:
        store, placement = self.store, self.placement
        rows, claim = placement.rows, placement.claim
        if claim is not None:
            entries = rows, slice(claim.table.shape[1])
            write_together(
                [(store.table, entries, claim.table), (store.lengths, rows, placement.ends)]
            )
        elif rows is None:
            store.lengths.copy_(placement.ends)
        else:
            store.lengths[rows] = placement.ends

    def promised(self) -> Tensor:
        """The pages that it writes to, although they look free until it commits."""
        claim = self.placement.claim
        return self.store.lengths[:0] if claim is None else claim.table[claim.fresh]


def completed(new: Tensors, options: Options) -> tuple[Tensors, Options]:
    """If q and k hold the same tokens, copies the lengths and offsets of one side to the other."""
    if new.page_table is not None:
        raise ValueError("page_table must be None with a cache, which has pages of its own")
    if options.layout != "thd" and (new.q_lens is None) == (new.kv_lens is None):
        return new, options
    options = typed(new, options)
    axis = 0 if options.layout == "thd" else options.layout.find("s")
    if new.q.shape[axis : axis + 1] != new.k.shape[axis : axis + 1]:
        return new, options
    if (new.cu_seqlens_q is None) != (new.cu_seqlens_kv is None):
        offsets = new.cu_seqlens_kv if new.cu_seqlens_q is None else new.cu_seqlens_q
        new = new._replace(cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        if stated := [n for n in (options.max_seqlen_q, options.max_seqlen_kv) if n is not None]:
            options = options._replace(max_seqlen_q=stated[0], max_seqlen_kv=stated[-1])
    if (new.q_lens is None) != (new.kv_lens is None):
        lens = new.kv_lens if new.q_lens is None else new.q_lens
        new = new._replace(q_lens=lens, kv_lens=lens)
    return new, options


def without_terms(new: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The step as a call that can be checked alone. A mask or a bias spans cached keys too."""
    if not new.has_terms():
        return new, options
    return new._replace(**_NO_TERMS), options._replace(reset_after=None)


def _write(pool: Tensor, placement: Placement, x: Tensor, layout: str) -> None:
    pages, offsets = placement.pages, placement.offsets
    if isinstance(pages, slice) and isinstance(offsets, slice):
        block(pool, pages, offsets).copy_(as_bhsd(x, layout))
    elif layout in ("bshd", "thd"):
        pool[pages, :, offsets] = x
    else:
        pool[pages, :, offsets] = from_bhsd(as_bhsd(x, layout), "bshd")


def _table(store: Store, placement: Placement, span: int) -> Tensor:
    """The page table of the step's sequences, as far as `span` tokens."""
    rows = placement.rows
    if store.table is None:
        if not isinstance(rows, Tensor):
            rows = torch.arange(len(placement.ends), device=store.keys.device)
        return rows[:, None]
    table = store.table[:, : pages_for(span, store.page_size)]
    if (claim := placement.claim) is None:
        table = table if rows is None else table[rows]
    else:
        missing = table.shape[1] - claim.table.shape[1]
        table = torch.nn.functional.pad(claim.table, (0, missing)) if missing else claim.table
    if is_readable(table) and table.numel():  # A GPU's kernels clamp page numbers.
        lowest, highest = map(int, table.aminmax())
        if lowest < 0 or highest > store.last_page:
            raise ValueError(f"the cache's table must name its own pages, got {table}")
    return table


def _spans_keys(term: Tensor | None) -> TypeGuard[Tensor]:
    return term is not None and term.dim() > 0 and term.shape[-1] != 1


def _narrow(term: Tensor, span: int) -> Tensor:
    return term[..., :span] if _spans_keys(term) else term
