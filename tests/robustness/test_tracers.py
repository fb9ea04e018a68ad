"""Every way in, traced on one set of lengths and run on another."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnfuse_core
import attnfuse_ops
import attnfuse_te
from attnfuse_flash import flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::attnfuse_core.FallbackWarning"
)

TRACERS = {
    "jit": lambda function, *example: torch.jit.trace(function, example, check_trace=False),
    **{
        mode: lambda function, *example, mode=mode: make_fx(function, tracing_mode=mode)(*example)
        for mode in ("real", "fake", "symbolic")
    },
}
CORE = attnfuse_te.DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type="padding_causal")


def offsets(lens):
    return torch.nn.functional.pad(lens.cumsum(0), (1, 0))


def packed(lens, **more):
    return {"cu_seqlens_q": offsets(lens), "cu_seqlens_kv": offsets(lens), **more}


def appended(x, lens):
    caches, new = (x.clone(), -x), x[:, :1] + 1
    out = flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=lens - 1, causal=True)
    return out, *caches


def packed_weights(x, lens, **longest):
    x = x.flatten(0, 1)
    return attnfuse_ops.attention_weights(x, x, layout="thd", **packed(lens, **longest))


# Each takes x, [2, 6, 2, 8], and two lengths.
CALLS = {
    "attention": lambda x, lens: attnfuse_ops.attention(x, x, x, layout="bshd", kv_lens=lens),
    "packed": lambda x, lens: attnfuse_ops.attention(
        *[x.flatten(0, 1)] * 3, layout="thd", **packed(lens)
    ),
    "weights": lambda x, lens: attnfuse_ops.attention_weights(x, x, layout="bshd", kv_lens=lens),
    "packed_weights": lambda x, lens: packed_weights(x, lens, max_seqlen_q=6, max_seqlen_kv=6),
    "te_lengths": lambda x, lens: CORE(x, x, x, **packed(lens)),
    "te_mask": lambda x, lens: CORE(x, x, x, torch.arange(6) >= lens[:, None, None, None]),
    "flash_varlen": lambda x, lens: flash_attn_varlen_func(
        *[x.flatten(0, 1)] * 3, offsets(lens), offsets(lens), 6, 6
    ),
    "flash_kvcache": appended,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_other_lengths_give_their_own_results(tracer, name):
    x, call = torch.randn(2, 6, 2, 8), CALLS[name]
    traced = TRACERS[tracer](lambda x, lens: call(x, lens), x, torch.tensor([6, 6]))
    lens = torch.tensor([0, 4])
    torch.testing.assert_close(traced(x, lens), call(x, lens))
    if name != "te_mask":  # Any lengths make a valid mask.
        with pytest.raises((ValueError, RuntimeError, torch.jit.Error), match="must"):
            traced(x, torch.tensor([-3, 4]))


def test_a_cache_under_jit_follows_its_sizes():
    def attend(x):
        whole = flash_attn_with_kvcache(x, x, x)
        return whole, flash_attn_with_kvcache(x, x, x, cache_seqlens=x.shape[1] - 2)

    traced, longer = TRACERS["jit"](attend, torch.randn(2, 4, 2, 8)), torch.randn(2, 9, 2, 8)
    torch.testing.assert_close(traced(longer), attend(longer))


def test_a_window_that_jit_would_freeze_is_refused():
    def attend(x):
        return attnfuse_ops.attention(x, x, x, window=(x.shape[2] // 2, 0))

    with pytest.raises(attnfuse_core.UnsupportedError, match="window must hold ints"):
        TRACERS["jit"](attend, torch.randn(1, 1, 6, 8))


@pytest.mark.parametrize("tracer", TRACERS)
def test_weights_whose_shape_depends_on_values_are_refused(tracer):
    with pytest.raises(ValueError, match="needs max_seqlen_q and max_seqlen_kv"):
        TRACERS[tracer](
            lambda x, lens: packed_weights(x, lens), torch.randn(2, 6, 2, 8), torch.tensor([6, 6])
        )
