"""What SDPA does while attnfuse is active: decide whose call it is, and run it."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch import Tensor, is_inference_mode_enabled
from torch.nn.attention import sdpa_kernel

from attnfuse_ops.calls.activation import state
from attnfuse_ops.calls.activation.decision import ForTorch, Given, Settings, decide
from attnfuse_ops.calls.activation.policies import saved_as_sdpa
from attnfuse_ops.calls.activation.torch_private import (
    FLAGGED,
    Flags,
    example_of,
    may_be_checkpointed,
    never_traced,
    sdp_flags,
)
from attnfuse_ops.calls.sdpa_form import Form
from attnfuse_ops.runtime import tally
from attnfuse_ops.runtime.memo import Entry, enter
from attnfuse_ops.torch_private import is_traced

_RULED_OUT = ForTorch("sdpa_kernel rules out flash attention")
_FROM_A_BACKEND = ForTorch("a backend made the call")
_NOTHING = nullcontext()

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
        is_on, flags = state.is_on or state.is_on_here(), (now := sdp_flags())
        if type(query) is not Tensor and is_traced(query):
            is_on = state.is_on_for_compiled_code()
        elif may_be_checkpointed() and (dropout_p or not is_inference_mode_enabled()):
            # Inference mode looks like a checkpoint, and a search would slow down serving.
            is_on, flags = state.for_call(given, dropout_p, now)
        if not is_on:  # The kernel is here for a `LocalActivation`, or for a checkpoint.
            return torchs(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if not flags[0] or _IN_BACKEND.get():
            with _under(flags, now):
                return on_torch(_FROM_A_BACKEND if flags[0] else _RULED_OUT, given, settings)[0]
        entered = _IN_BACKEND.set(True)
        try:
            if flags == now and (outputs := enter(bind, (given, settings, flags))) is not None:
                return outputs[0]
            with _under(flags, now) if query.is_cuda else _NOTHING:
                way = decide(given, settings)
            if isinstance(way, Form):
                with saved_as_sdpa(given, settings) if way.is_fused else _NOTHING:
                    return way.run(*given)[0]
            with _under(flags, now):
                return on_torch(way, given, settings)[0]
        finally:
            _IN_BACKEND.reset(entered)

    def bind(given: Given, settings: Settings, _: Flags) -> Entry:
        if isinstance(way := decide(given, settings), ForTorch):
            return Entry((on_torch, way, given, settings), [], way.is_final)
        entry = way.bind(*given)
        # On a GPU, torch may have a fused kernel for other lengths or strides.
        return entry._replace(lengths=[]) if given[0].is_cuda else entry

    def on_torch(way: ForTorch, given: Given, settings: Settings) -> tuple[Tensor]:
        with _tallied(way, given) if tally.OPEN else _NOTHING:
            return way.run(torchs, given, settings)

    return kernel


def _under(flags: Flags, now: Flags) -> AbstractContextManager[object]:
    """They differ in a recomputation that is outside its forward's `sdpa_kernel`."""
    return _NOTHING if flags == now else sdpa_kernel([*itertools.compress(FLAGGED, flags)])


def _tallied(way: ForTorch, given: Given) -> AbstractContextManager[None]:
    q, k = [() if x.is_nested else tuple(map(example_of, x.shape)) for x in given[:2]]
    kind = tally.Kind(q, k, given[0].dtype, "forward", "torch", way.in_words())
    if not is_traced(given[0]):
        return tally.timed(kind, way.problem)
    tally.add(kind._replace(step="compiled"))  # Compiled code will not come back here.
    return _NOTHING
