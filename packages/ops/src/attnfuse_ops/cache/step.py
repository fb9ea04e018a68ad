"""One step of a cache: append the new tokens, and attend over all that the cache then holds.

A step that fails must leave the cache as it was, so it has three stages:

1. Work out where the tokens go. All checks happen here, or earlier.
2. Write the tokens past the ends of their sequences, where they do not count yet, and attend.
3. Store the new lengths and pages, which makes them count.

A backend's `StepKernel` does all three in one call, and its `Bookkeeper` each in one launch.
torch's operators define them, and serve wherever a backend has neither.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from attnfuse_core import (
    Options,
    Problem,
    Tensors,
    Trait,
    UnsupportedError,
    empty_outputs,
    from_bhsd,
    hooks_of,
)
from attnfuse_core.bookkeeping import SHORT_STEP, Append, Bookkeeper, StepKernel, Tape
from attnfuse_core.store import Store, pages_for
from attnfuse_ops.cache import headroom, long_step, window
from attnfuse_ops.cache.torch_append import place
from attnfuse_ops.library import score_mod
from attnfuse_ops.runtime.arguments import typed
from attnfuse_ops.runtime.bookkeepers import bookkeeper_for
from attnfuse_ops.runtime.plans import prepare
from attnfuse_ops.runtime.running import forward_on
from attnfuse_ops.runtime.selection import Choice

_NO_TERMS: dict[str, Any] = {
    "biases": (),
    **dict.fromkeys(("mask", "sparse_queries", "sparse_keys", "sparse_runs")),
}


class CallOverCache(NamedTuple):
    """An ordinary call, whose keys and values are the cache's as they will be after the step."""

    choice: Choice
    problem: Problem
    tensors: Tensors


class StepPlan(NamedTuple):
    """What a kind of step needs, whatever the cache holds. It has no tensor."""

    alone: Problem  # the new tokens, as if there were no cache
    options: Options
    limit: int  # No sequence may grow past this: it is all the keys that a mask or a bias spans.
    is_long: bool  # whether it runs on a copy, as long_step.py describes
    renumbers: bool  # whether it needs a `window.Renumbering`
    is_traceable: bool  # whether it must keep to torch's operators
    checks_values: bool = False  # whether its caller must check the call's lengths and offsets
    keeper: Bookkeeper | None = None
    tape: Tape | None = None
    kernel: StepKernel | None = None
    kernel_runs: tuple[Choice, Problem] | None = None  # for `explain` and profiles


def plan_step(
    store: Store, slots: Tensor | None, new: Tensors, options: Options, traceable: bool = False
) -> tuple[StepPlan, Tensors]:
    """Raises on bad input. Returns the tensors to run the plan on, too."""
    new, options = completed(new, options)
    checked, plain = without_terms(new, options)
    if traceable := traceable or options.score_mod is not None:
        alone, checked = score_mod.checked(checked, plain)
    else:  # Never traced, whatever another thread may be compiling.
        alone, checks_values, _ = prepare(checked, plain, contents=False)
    store.check(new, alone.layout, options.kv_dtype, slots)
    window.check_call(store, alone, options)
    limit = store.max_len
    if new.has_terms():
        options = typed(new, options)
        checked = checked._replace(**{name: getattr(new, name) for name in _NO_TERMS})
        terms = new.mask, new.sparse_keys, *new.biases
        limit = min([limit, *[x.shape[-1] for x in terms if _spans_keys(x)]])
    has_window = store.dropped is not None
    is_long = has_window and alone.kv_len > SHORT_STEP and alone.batch > 0
    renumbers = has_window and window.counts_from_the_start(new, options)
    plan = StepPlan(alone, options, limit, is_long, renumbers, traceable)
    if traceable:
        return plan, checked
    if (keeper := bookkeeper_for(alone, checked)) is not None:
        return plan._replace(keeper=keeper), checked
    return _with_kernel(plan._replace(checks_values=checks_values), store, slots, checked), checked


def _with_kernel(plan: StepPlan, store: Store, slots: Tensor | None, new: Tensors) -> StepPlan:
    """Asks the backend that would attend over a full cache for its `StepKernel`."""
    alone, limit = plan.alone, plan.limit
    if plan.is_long or not alone.batch or not store.keys.is_cpu or alone.others:
        return plan
    lengths, table = store.lengths[: alone.batch], None
    if _needs_a_table(store, slots, alone):
        table = lengths[:, None].expand(-1, pages_for(limit, store.page_size))
    centers = None if store.key_centers is None else store.key_centers[: alone.batch]
    try:
        call = _over_the_cache(store, new, plan.options, alone, limit, lengths, table, centers)
        full = prepare(*call, contents=False)
        choice = full.choose_without_warning()
    except (ValueError, UnsupportedError):
        return plan  # If the step attends at all, it says what is wrong at its real length.
    if choice.warnings or (bind_step := hooks_of(choice.backend.backend).bind_step) is None:
        return plan
    problem = full.problem._replace(kv_len=alone.kv_len, page_size=None)
    kernel = bind_step(problem, new, limit, plan.renumbers)
    return plan._replace(kernel=kernel, kernel_runs=(choice, full.problem))


class PlacedStep(NamedTuple):
    """A step whose tokens have their places."""

    plan: StepPlan
    store: Store
    slots: Tensor | None
    new: Tensors
    append: Append
    copy_back: long_step.CopyBack | None  # If there is one, `store` is a copy of the cache.
    call: CallOverCache | None = None  # once they are written, if there is any attention to run

    @classmethod
    def of(
        cls,
        plan: StepPlan,
        store: Store,
        slots: Tensor | None,
        new: Tensors,
        promised: Sequence[int] = (),
    ) -> "PlacedStep":
        def append_to(
            store: Store, slots: Tensor | None = None, promised: Sequence[int] = ()
        ) -> Append:
            if plan.keeper is not None:
                return plan.keeper.place(store, slots, plan.alone, new, plan.limit)
            return place(store, slots, plan.alone, new, plan.limit, promised)

        if not plan.is_long:
            return cls(plan, store, slots, new, append_to(store, slots, promised), None, None)
        append, back = long_step.place(store, slots, plan.alone, new, promised, append_to)
        return cls(plan, back.copy, None, new, append, back, None)

    def prepare_call(self) -> tuple[CallOverCache, window.Renumbering | None]:
        """Raises if no backend takes it."""
        plan, store, slots, new, append, _, _ = self
        options = plan.options._replace(finite_padding=append.can_clear)
        # Where only a GPU knows the lengths, attention is handed all the room that they might use.
        span = min(plan.limit, store.room) if append.longest is None else append.longest
        lengths: Tensor | None = append.ends
        table, renumbering = None, None
        if _needs_a_table(store, slots, plan.alone):
            table = append.page_table(span)
            if plan.renumbers:
                renumbering = window.Renumbering.of(store, slots, append.ends, table, plan.limit)
                lengths, span, table = renumbering[:3]
        elif append.is_even:  # More kernels take such sequences without their lengths.
            lengths = None
        tensors, options = _over_the_cache(
            store, new, options, plan.alone, span, lengths, table, append.key_centers
        )
        if not plan.is_traceable:
            prepared = prepare(tensors, options, contents=False)
            return CallOverCache(prepared.choice, prepared.problem, tensors), renumbering
        problem, _ = score_mod.prepared(tensors, options, contents=False)
        if problem.training:
            raise UnsupportedError(
                "attention with a cache has no gradients, but a tensor in score_mod requires grad"
            )
        return CallOverCache(score_mod.choice_for(problem), problem, tensors), renumbering

    def written(self) -> "PlacedStep":
        """The step as an `attnfuse_core.bookkeeping.WrittenStep`."""
        alone = self.plan.alone
        if alone.q_len == 0 and alone.layout != "thd" and not self.new.has_terms():
            self.append.write(clear=False)
            return self
        call, renumbering = self.prepare_call()
        reads_padding = Trait.READS_PADDING in call.choice.backend.traits
        self.append.write(clear=reads_padding and self.append.can_clear)
        if renumbering is not None:
            renumbering.fill()
        return self._replace(call=call)

    @property
    def fresh_pages(self) -> list[int]:
        holder: Any = self.copy_back or self.append  # Only torch's appends run side by side.
        return [] if (claim := holder.claim) is None else claim.table[claim.fresh].tolist()

    def attend(self) -> tuple[Tensor, Tensor]:
        if self.call is None or 0 in self.new.q.shape[:-1]:
            out, lse = empty_outputs(self.new, self.plan.alone.layout, self.plan.alone.dtype)
            return out, lse
        return forward_on(*self.call)

    def commit(self) -> None:
        self.append.commit()
        if self.copy_back is not None:
            self.copy_back.commit()


def run_in_stages(
    plan: StepPlan, store: Store, slots: Tensor | None, new: Tensors
) -> tuple[Tensor, Tensor]:
    check_room(plan, store, slots, new)
    if plan.tape is None:
        return _stages(plan, store, slots, new)
    given = *store, slots, *new.flattened()
    inputs = [x for x in given if x is not None and isinstance(x, Tensor)]
    return plan.tape(partial(_stages, plan, store, slots, new), inputs)


def check_room(plan: StepPlan, store: Store, slots: Tensor | None, new: Tensors) -> None:
    """Raises beforehand, where placing the tokens could only assert."""
    if plan.keeper is not None or not store.lengths.is_cpu:
        headroom.check_step(store, slots, plan.alone, new, plan.limit)


def _stages(
    plan: StepPlan, store: Store, slots: Tensor | None, new: Tensors
) -> tuple[Tensor, Tensor]:
    step = PlacedStep.of(plan, store, slots, new).written()
    outputs = step.attend()
    step.commit()
    return outputs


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


def _needs_a_table(store: Store, slots: Tensor | None, alone: Problem) -> bool:
    return store.table is not None or slots is not None or alone.layout == "thd"


def _over_the_cache(
    store: Store,
    new: Tensors,
    options: Options,
    alone: Problem,
    span: int,
    lengths: Tensor | None,
    table: Tensor | None,
    centers: Tensor | None,
) -> tuple[Tensors, Options]:
    """The step's call, over the first `span` tokens that each of its sequences holds."""
    if table is None:
        pools = [from_bhsd(x[: alone.batch, :, :span], alone.layout) for x in store.pools]
    else:
        pools = [x if store.table is not None else x[:, :, :-1] for x in store.pools]
        options = options._replace(max_seqlen_kv=span)
        if alone.layout == "thd" and options.max_seqlen_q is None:
            options = options._replace(max_seqlen_q=alone.q_len)
    held: dict[str, Any] = dict(zip(("k", "v", "k_scale", "v_scale"), pools, strict=False))
    if centers is not None:
        held["k_center"] = centers
    mask, keys = [x if x is None else _narrow(x, span) for x in (new.mask, new.sparse_keys)]
    new = new._replace(mask=mask, sparse_keys=keys, biases=[_narrow(x, span) for x in new.biases])
    return new._replace(kv_lens=lengths, cu_seqlens_kv=None, page_table=table, **held), options


def _spans_keys(term: Tensor | None) -> TypeGuard[Tensor]:
    return term is not None and term.dim() > 0 and term.shape[-1] != 1


def _narrow(term: Tensor, span: int) -> Tensor:
    return term[..., :span] if _spans_keys(term) else term
