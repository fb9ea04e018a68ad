"""What SDPA does while attnfuse is active: decide whose call it is, and run it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import math_sdp_enabled

from attnfuse_ops import running, tally
from attnfuse_ops._native import are_plain, wants_gradients
from attnfuse_ops.activation.decision import ForTorch, Given, Ours, Settings, decide
from attnfuse_ops.activation.like_math import like_math
from attnfuse_ops.activation.torch_private import (
    example_of,
    is_flash_enabled,
    is_traced,
    is_watched_in_kernel,
    never_traced,
)
from attnfuse_ops.plans import SHORTCUTS
from attnfuse_ops.route import attend

_RULED_OUT = ForTorch("sdpa_kernel rules out flash attention")
_FROM_A_BACKEND = ForTorch("a backend made the call")


class _Thread(threading.local):
    is_in_backend = False


_THREAD = _Thread()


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
        is_plain = not is_watched_in_kernel() and are_plain(given)
        way: Ours | ForTorch
        if not is_flash_enabled():
            way = _RULED_OUT
        elif _THREAD.is_in_backend:
            way = _FROM_A_BACKEND
        else:
            way = _decided_once(given, settings) if is_plain else decide(given, settings)
        if isinstance(way, Ours):
            return _run(way, given, is_plain)
        if not tally.OPEN:
            return torchs(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        with _tallied(way, given):
            return torchs(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return kernel


def _decided_once(given: Given, settings: Settings) -> Ours | ForTorch:
    """`decide` takes longer than a small attention, so a call that repeats looks its answer up."""
    # All that the answer depends on, but for sizes, dtypes and devices, which the memo reads.
    query, key, value, mask = given
    facts: Any = settings + query.stride() + key.stride()[-1:] + value.stride()[-1:]
    if mask is not None:
        facts += (mask.requires_grad,)  # It sways torch's strides even with gradients off.
    if wants_gradients(given):
        facts += (torch.are_deterministic_algorithms_enabled(), math_sdp_enabled())
        facts += (query.requires_grad, key.requires_grad, value.requires_grad)
    if (way := SHORTCUTS.find(given, facts, ())) is None:
        way = decide(given, settings)
        if isinstance(way, Ours) or way.is_final:
            sizes = [n for x in given if x is not None for n in x.shape]
            sizes += [n for n in facts if type(n) is int]
            SHORTCUTS.keep(given, facts, (), way, lambda: [(n, n, i) for i, n in enumerate(sizes)])
    return way


def _run(way: Ours, given: Given, is_plain: bool) -> Tensor:
    form, plan, replaces_math = way
    tensors = form.seeded(form.tensors(*given))
    _THREAD.is_in_backend = True
    try:
        if is_plain and plan is not None and not plan.problem.gradients:
            out = running.forward_on(plan.choice, plan.problem, tensors)[0]
        elif replaces_math:
            out = like_math(tensors, form.options)
        else:
            out = attend(tensors, form.options)[0]
    finally:
        _THREAD.is_in_backend = False
    return form.result(out)


def _tallied(way: ForTorch, given: Given) -> AbstractContextManager[None]:
    q, k = [() if x.is_nested else tuple(map(example_of, x.shape)) for x in given[:2]]
    kind = tally.Kind(q, k, given[0].dtype, "forward", "torch", way.in_words())
    if not is_traced(given[0]):
        return tally.timed(kind)
    tally.add(kind._replace(step="compiled"))  # Compiled code will not come back here.
    return nullcontext()
