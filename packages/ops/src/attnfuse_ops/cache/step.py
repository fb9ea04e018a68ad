"""One step: it is planned and checked whole, then run, and only then made to count."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Options, Problem, Tensors, as_bhsd, check_call, empty_outputs, from_bhsd
from attnfuse_ops import checked, selection
from attnfuse_ops.cache.placement import Placement, place
from attnfuse_ops.cache.store import Store, block, pages_for
from attnfuse_ops.library import forward_problem

# Skv is rounded up to a multiple of this, so that selection meets a new problem only now and then.
_GRAIN = 64

_PROBLEMS: dict[Hashable, Problem] = {}


class Step(NamedTuple):
    store: Store
    new: Tensors
    placement: Placement
    # Attention over the cache as it will be.
    problem: Problem
    tensors: Tensors

    @classmethod
    def plan(
        cls,
        store: Store,
        slots: Tensor | None,
        new: Tensors,
        settings: dict[str, Any],
        alone: Problem,
    ) -> "Step":
        """Raises on bad input. `alone` describes the call as `without_terms` leaves it."""
        layout = alone.layout
        store.check(new, layout, slots)
        terms = [x for x in (new.mask, *new.biases) if x is not None]
        span = min([store.max_len, *(x.shape[-1] for x in terms if _has_key_axis(x))])
        placement = place(store, slots, alone, new, span)

        dense = store.table is None and slots is None and layout != "thd"
        # A prompt's sequences are often equally long, and more kernels take them without lengths.
        even = dense and alone.q_len > 1 and isinstance(placement.offsets, slice)
        if placement.longest is not None:
            span = placement.longest if even else min(span, _round_up(placement.longest))
        if dense:
            held = slice(0, alone.batch), slice(0, span)
            k = from_bhsd(block(store.keys, *held), layout)
            v = from_bhsd(block(store.values, *held), layout)
            tensors = new._replace(k=k, v=v, kv_lens=None if even else placement.ends)
        else:
            k, v = store[:2] if store.table is not None else (x[:, :, :-1] for x in store[:2])
            table = _table(store, placement, span)
            tensors = new._replace(
                k=k, v=v, kv_lens=placement.ends, cu_seqlens_kv=None, page_table=table
            )
            settings = settings | {"max_seqlen_kv": span}

        if terms:
            mask = None if new.mask is None else _narrow(new.mask, span)
            tensors = tensors._replace(mask=mask, biases=[_narrow(x, span) for x in new.biases])
            if layout == "thd" and settings.get("max_seqlen_q") is None:
                settings = settings | {"max_seqlen_q": alone.q_len}
            check_call(tensors, options := Options(**settings))
            return cls(store, new, placement, Problem.of(tensors, options), tensors)
        # `alone` forgets a window that is wider than the new tokens.
        window = settings.get("window_left"), settings.get("window_right")
        signature = alone, window, span, even, None if dense else k.shape[2]
        if (problem := _PROBLEMS.get(signature)) is None:
            problem = Problem.of(tensors, Options(**settings))
            checked.remember(_PROBLEMS, signature, problem)
        return cls(store, new, placement, problem, tensors)

    def run(self) -> tuple[Tensor, Tensor]:
        store, new, placement, problem, tensors = self
        selection.select(problem)  # A refusal must come before any write.
        claim = placement.claim
        for pool, x in ((store.keys, new.k), (store.values, new.v)):
            if claim is not None and len(claim.sources):
                pool[claim.targets] = pool[claim.sources]
            if problem.batch:
                _write(pool, placement, x, problem.layout)
        # With no query, a step only appends.
        out, lse = (
            forward_problem(problem, tensors)
            if new.q.shape[:-1].numel()
            else empty_outputs(tensors, problem.layout)
        )
        if claim is not None and store.table is not None:
            store.table[placement.rows, : claim.table.shape[1]] = claim.table
        if placement.rows is None:
            store.lengths.copy_(placement.ends)
        else:
            store.lengths[placement.rows] = placement.ends
        return out, lse


def completed(new: Tensors, settings: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Where q and k hold the same tokens, lengths and offsets given for one serve the other."""
    if new.page_table is not None:
        raise ValueError("page_table must be None with a cache, which has pages of its own")
    layout = settings.get("layout", "bhsd")
    if layout != "thd" and (new.q_lens is None) == (new.kv_lens is None):
        return new, settings
    axis = 0 if layout == "thd" else layout.find("s")
    if new.q.shape[axis : axis + 1] != new.k.shape[axis : axis + 1]:
        return new, settings
    if (new.cu_seqlens_q is None) != (new.cu_seqlens_kv is None):
        offsets = new.cu_seqlens_kv if new.cu_seqlens_q is None else new.cu_seqlens_q
        new = new._replace(cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        names = ("max_seqlen_q", "max_seqlen_kv")
        if stated := [settings[name] for name in names if settings.get(name) is not None]:
            settings = settings | dict(zip(names, (stated[0], stated[-1]), strict=True))
    if (new.q_lens is None) != (new.kv_lens is None):
        lens = new.kv_lens if new.q_lens is None else new.q_lens
        new = new._replace(q_lens=lens, kv_lens=lens)
    return new, settings


def without_terms(new: Tensors, settings: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Less what spans the cached keys, a step is a plain call, and is checked as one."""
    if new.mask is None and not new.biases:
        return new, settings
    rest = {name: value for name, value in settings.items() if name != "reset_after"}
    return new._replace(mask=None, biases=[]), rest


def _write(pool: Tensor, placement: Placement, x: Tensor, layout: str) -> None:
    pages, offsets = placement.pages, placement.offsets
    if isinstance(pages, slice) and isinstance(offsets, slice):
        block(pool, pages, offsets).copy_(as_bhsd(x, layout))
    elif layout in ("bshd", "thd"):
        pool[pages, :, offsets] = x
    else:
        pool[pages, :, offsets] = from_bhsd(as_bhsd(x, layout), "bshd")


def _table(store: Store, placement: Placement, span: int) -> Tensor:
    rows = placement.rows
    if store.table is None:
        if not isinstance(rows, Tensor):
            rows = torch.arange(len(placement.ends), device=store.keys.device)
        return rows[:, None]
    table = store.table[:, : pages_for(span, store.page_size)]
    if (claim := placement.claim) is None:
        table = table if rows is None else table[rows]
        if table.is_cpu and table.numel():  # A GPU's kernels clamp page numbers.
            lowest, highest = map(int, table.aminmax())
            if lowest < 0 or highest > store.last_page:
                raise ValueError(f"the cache's table must name its own pages, got {table}")
        return table
    missing = table.shape[1] - claim.table.shape[1]
    return torch.nn.functional.pad(claim.table, (0, missing)) if missing else claim.table


def _has_key_axis(term: Tensor) -> bool:
    return term.dim() > 0 and term.shape[-1] != 1


def _narrow(term: Tensor, span: int) -> Tensor:
    return term[..., :span] if _has_key_axis(term) else term


def _round_up(length: int) -> int:
    return pages_for(length, _GRAIN) * _GRAIN
