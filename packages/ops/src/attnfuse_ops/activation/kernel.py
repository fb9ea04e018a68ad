"""What SDPA does while attnfuse is active: decide whose call it is, and run it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch import Tensor

from attnfuse_ops import tally
from attnfuse_ops._native import signature
from attnfuse_ops.activation.decision import ForTorch, Given, Ours, Settings, decide
from attnfuse_ops.activation.second_order import TwiceDifferentiable
from attnfuse_ops.activation.torch_private import (
    example_of,
    is_flash_enabled,
    is_traced,
    is_watched_in_kernel,
    never_traced,
)
from attnfuse_ops.plans import SHORTCUTS, keep_shortcut
from attnfuse_ops.route import attend

_RULED_OUT = ForTorch("sdpa_kernel rules out flash attention")
_FROM_A_BACKEND = ForTorch("a backend made the call")
_UNTALLIED = nullcontext()

_IN_BACKEND = ContextVar("in_backend", default=False)


def kernel_ahead_of(torchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A kernel for SDPA that hands to `torchs` what it does not take."""

    @never_traced
    def kernel(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        given, settings = (query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa)
        way: Ours | ForTorch
        if not is_flash_enabled():
            way = _RULED_OUT
        elif _IN_BACKEND.get():
            way = _FROM_A_BACKEND
        else:
            # Deciding takes longer than a small attention, so a call that repeats looks it up.
            seen_as = None if is_watched_in_kernel() else signature(given, settings)
            way = SHORTCUTS.get(seen_as) or _decided(given, settings, seen_as)
        if isinstance(way, Ours):
            entered = _IN_BACKEND.set(True)
            try:
                form, plan, replaces_math = way
                tensors = form.seeded(form.tensors(query, key, value, attn_mask))
                out = attend(tensors, form.options, plan)[0]
                # Backward needs the original.
                return form.result(out.clone() if replaces_math else out)
            finally:
                _IN_BACKEND.reset(entered)
        with _tallied(way, given) if tally.OPEN else _UNTALLIED:
            out = torchs(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if way.second_order is None:
            return out
        return TwiceDifferentiable.apply(out, way.second_order, *given)

    return kernel


def _decided(given: Given, settings: Settings, seen_as: bytes | None) -> Ours | ForTorch:
    way = decide(given, settings)
    if isinstance(way, Ours) and way.plan and (seen_as is None or way.plan.problem.training):
        way = way._replace(plan=None)  # Autograd or the dispatcher has to see the call first.
    if seen_as is not None and (isinstance(way, Ours) or way.is_final):
        keep_shortcut(seen_as, way)
    return way


def _tallied(way: ForTorch, given: Given) -> AbstractContextManager[None]:
    q, k = [() if x.is_nested else tuple(map(example_of, x.shape)) for x in given[:2]]
    kind = tally.Kind(q, k, given[0].dtype, "forward", "torch", way.in_words())
    if not is_traced(given[0]):
        return tally.timed(kind)
    tally.add(kind._replace(step="compiled"))  # Compiled code will not come back here.
    return _UNTALLIED
