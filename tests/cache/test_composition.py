"""A cache, FP8 scales and a score function go together in any mix."""

import copy

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from tests.cache.harness import over_the_kinds

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
FP8, SCALES = torch.float8_e4m3fn, (0.5, 0.25, 2.0)


def by_key(score, batch, head, q_idx, kv_idx):
    return score + (head + 1) * kv_idx.sin()


def inputs(fp8):
    torch.manual_seed(0)
    qkv = [torch.randn(2, heads, 9, 16) for heads in (4, 2, 2)]
    return [x.to(FP8) for x in qkv] if fp8 else qkv


def expected(qkv, fp8, score_mod):
    exact = [x.double() * (scale if fp8 else 1) for x, scale in zip(qkv, SCALES, strict=True)]
    bias = by_key(0, 0, torch.arange(4)[:, None, None], 0, torch.arange(9)) if score_mod else None
    return attnfuse_ops.attention(*exact, causal=True, bias=bias, backend="reference")


def assert_close(out, wanted):
    allowed = 4 * torch.finfo(out.dtype).eps * wanted.abs().max().item()
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=allowed)


def maybe_compiled(compiled):
    torch.compiler.reset()
    attention = attnfuse_ops.attention
    return torch.compile(attention, fullgraph=True, backend="aot_eager") if compiled else attention


@pytest.mark.sweep(always=lambda compiled, **_: not compiled, at_least=8)
@over_the_kinds
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("fp8", "score_mod"), [(True, None), (False, by_key), (True, by_key)])
def test_with_a_cache(fp8, score_mod, compiled, paging):
    qkv, attention = inputs(fp8), maybe_compiled(compiled)
    cache = attnfuse_ops.KVCache(2, 12, 2, 16, dtype=qkv[0].dtype, **paging)
    options = {"causal": True, "descale": SCALES if fp8 else None, "score_mod": score_mod}
    steps = zip(*(x.split(3, dim=2) for x in qkv), strict=True)
    out = torch.cat([attention(*new, cache=cache, **options) for new in steps], dim=2)
    assert_close(out, expected(qkv, fp8, score_mod))
    assert cache.lengths.tolist() == [9, 9]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_fp8_with_a_score_mod(compiled):
    out = maybe_compiled(compiled)(*inputs(True), causal=True, descale=SCALES, score_mod=by_key)
    assert out.dtype == torch.bfloat16
    assert_close(out, expected(inputs(True), True, by_key))


@over_the_kinds
def test_a_score_mod_that_trains_is_refused_before_the_cache_changes(paging):
    cache = attnfuse_ops.KVCache(2, 12, 2, 16, dtype=torch.float32, **paging)
    before, gain = copy.deepcopy(cache), torch.ones((), requires_grad=True)
    with pytest.raises(attnfuse_core.UnsupportedError, match="a tensor in score_mod requires grad"):
        attnfuse_ops.attention(
            *inputs(False), cache=cache, score_mod=lambda score, *_: score * gain
        )
    assert torch.equal(cache.lengths, before.lengths)
    assert torch.equal(cache.keys, before.keys)
