"""One step of a cache: append the new tokens, and attend over all that the cache then holds.

A step that fails must leave the cache as it was, so it has three stages:

1. Work out where the tokens go, and prepare the attention. All checks happen here.
2. Write the tokens past the ends of their sequences, where they do not count yet, and attend.
3. Store the new lengths and pages, which makes them count.

On a GPU, a backend's `Bookkeeper` does each stage in one launch.
"""

from collections.abc import Sequence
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
)
from attnfuse_core.bookkeeping import SHORT_STEP, Append
from attnfuse_core.values import check_contents
from attnfuse_ops.cache import long_step, window
from attnfuse_ops.cache.placement import place
from attnfuse_ops.cache.store import Store, block
from attnfuse_ops.cache.torch_append import TorchAppend
from attnfuse_ops.library import score_mod
from attnfuse_ops.runtime import selection
from attnfuse_ops.runtime.arguments import typed
from attnfuse_ops.runtime.bookkeepers import bookkeeper_for
from attnfuse_ops.runtime.plans import prepare, prepare_own
from attnfuse_ops.runtime.running import forward_on

_NO_TERMS: dict[str, Any] = {
    "biases": (),
    **dict.fromkeys(("mask", "sparse_queries", "sparse_keys", "sparse_runs")),
}


class Attention(NamedTuple):
    """An ordinary call, whose keys and values are the cache's as they will be after the step."""

    choice: selection.Choice
    problem: Problem
    tensors: Tensors
    renumbering: window.Renumbering | None  # It fills in the page table after the write.


class Step(NamedTuple):
    store: Store
    slots: Tensor | None
    new: Tensors
    options: Options
    alone: Problem  # the new tokens, as if there were no cache
    append: Append
    limit: int  # No sequence may grow past this: it is all the keys that a mask or a bias spans.
    copy_back: long_step.CopyBack | None  # If there is one, `store` is a copy of the cache.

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
        keeper = None
        if options.score_mod is None:  # Never traced, whatever another thread may be compiling.
            plan = prepare(checked, plain, contents=False)
            keeper = bookkeeper_for(alone := plan.problem, checked)
            if keeper is None and plan.checks_values:
                check_contents(alone, checked)
        else:
            alone, checked = score_mod.checked(checked, plain)
        store.check(new, alone.layout, options.kv_dtype, slots)
        window.check_call(store, alone, options)
        limit = store.max_len
        if new.has_terms():
            options = typed(new, options)
            checked = checked._replace(**{name: getattr(new, name) for name in _NO_TERMS})
            terms = new.mask, new.sparse_keys, *new.biases
            limit = min([limit, *[x.shape[-1] for x in terms if _spans_keys(x)]])

        def append_to(
            store: Store, slots: Tensor | None = None, promised: Sequence[Tensor] = ()
        ) -> Append:
            if keeper is not None:
                return keeper.place(store, slots, alone, checked, limit)
            placement = place(store, slots, alone, checked, limit, promised)
            return TorchAppend.of(store, alone, checked, placement)

        if store.dropped is None or alone.kv_len <= SHORT_STEP or not alone.batch:
            append = append_to(store, slots, promised)
            return cls(store, slots, checked, options, alone, append, limit, None)
        append, back = long_step.place(store, slots, alone, checked, promised, append_to)
        return cls(back.copy, None, checked, options, alone, append, limit, back)

    def attention(self) -> Attention:
        """Raises if no backend takes it."""
        store, slots, new, options, alone, append, limit, _ = self
        layout, pools, renumbering = alone.layout, store.pools, None
        # Where only a GPU knows the lengths, attention is handed all the room that they might use.
        span = min(limit, store.room) if (longest := append.longest) is None else longest
        if store.key_centers is not None:
            new = new._replace(k_center=append.key_centers)
        if append.can_clear:
            options = options._replace(finite_padding=True)
        if store.table is None and slots is None and layout != "thd":
            held = slice(0, alone.batch), slice(0, span)
            stored = [from_bhsd(block(x, *held), layout) for x in pools]
            # Sequences that are equally long need no lengths, and more kernels take them so.
            tensors = _over(new, stored, kv_lens=None if append.is_even else append.ends)
        else:
            stored = [x if store.table is not None else x[:, :, :-1] for x in pools]
            lengths, table = append.ends, append.page_table(span)
            if store.dropped is not None and window.counts_from_the_start(new, options):
                renumbering = window.Renumbering.of(store, slots, lengths, table, limit)
                lengths, table, span = renumbering.lengths, renumbering.table, renumbering.span
            tensors = _over(new, stored, kv_lens=lengths, cu_seqlens_kv=None, page_table=table)
            options = options._replace(max_seqlen_kv=span)
            if layout == "thd" and options.max_seqlen_q is None:
                options = options._replace(max_seqlen_q=alone.q_len)
        if new.has_terms():
            mask, keys = [x if x is None else _narrow(x, span) for x in (new.mask, new.sparse_keys)]
            biases = [_narrow(x, span) for x in new.biases]
            tensors = tensors._replace(mask=mask, sparse_keys=keys, biases=biases)

        if options.score_mod is None:
            plan = prepare_own(tensors, options)
            return Attention(plan.choice, plan.problem, tensors, renumbering)
        problem = score_mod.with_gradients(score_mod.traced_problem(tensors, options), tensors)
        if problem.training:
            raise UnsupportedError(
                "attention with a cache has no gradients, but a tensor in score_mod requires grad"
            )
        selection.announce(choice := selection.select(problem))
        return Attention(choice, problem, tensors, renumbering)

    def run(self) -> tuple[Tensor, Tensor]:
        outputs = self.attend(self.write())
        self.commit()
        return outputs

    def write(self) -> Attention | None:
        """Returns the attention that is then to be run, if there is any."""
        new, alone = self.new, self.alone
        only_appends = alone.q_len == 0 and alone.layout != "thd" and not new.has_terms()
        attention = None if only_appends else self.attention()
        reads_padding = (
            attention is not None and Trait.READS_PADDING in attention.choice.backend.traits
        )
        self.append.write(clear=reads_padding and self.append.can_clear)
        if attention is not None and attention.renumbering is not None:
            attention.renumbering.fill()
        return attention

    def attend(self, attention: Attention | None) -> tuple[Tensor, Tensor]:
        if attention is None or 0 in self.new.q.shape[:-1]:
            out, lse = empty_outputs(self.new, self.alone.layout, self.alone.dtype)
            return out, lse
        return forward_on(*attention[:3])

    def commit(self) -> None:
        self.append.commit()
        if self.copy_back is not None:
            self.copy_back.commit()

    def promised(self) -> Tensor:
        """The pages that it writes to, although they look free until it commits."""
        if self.copy_back is not None:
            return self.copy_back.claim.table[self.copy_back.claim.fresh]
        assert isinstance(self.append, TorchAppend), "steps run side by side only on the CPU"
        return self.append.promised()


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


def _over(new: Tensors, pools: Sequence[Tensor], **others: Any) -> Tensors:
    """The call over some of `Store.pools`."""
    if len(pools) > 2:
        others |= {"k_scale": pools[2], "v_scale": pools[3]}
    return new._replace(k=pools[0], v=pools[1], **others)


def _spans_keys(term: Tensor | None) -> TypeGuard[Tensor]:
    return term is not None and term.dim() > 0 and term.shape[-1] != 1


def _narrow(term: Tensor, span: int) -> Tensor:
    return term[..., :span] if _spans_keys(term) else term
