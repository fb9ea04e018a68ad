"""Caches that keep keys and values in fewer bits than they come in."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_ops
from attnfuse_ops import KVCache
from tests.cache.harness import STORAGES, as_stored, center_of, over_the_kinds, poison

E4M3 = torch.float8_e4m3fn


@over_the_kinds
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [*((torch.float32, x) for x in STORAGES), (torch.bfloat16, torch.int8), (torch.float16, E4M3)],
    ids=str,
)
def test_steps_attend_over_what_is_stored(dtype, storage, backend, paging):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, h, 25, d).to(dtype) for h, d in ((4, 16), (2, 16), (2, 8)))
    cache = KVCache(3, 30, 2, 16, v_head_dim=8, dtype=dtype, storage=storage, **paging)
    poison(cache)
    steps = zip(*(x.split([18, 5, 1, 1], 2) for x in (q, k, v)), strict=True)
    parts = [attnfuse_ops.attention(*x, causal=True, cache=cache, backend=backend) for x in steps]
    k, v = as_stored(k, storage, center_of(k)), as_stored(v, storage)
    expected = scaled_dot_product_attention(q.float(), k, v, is_causal=True, enable_gqa=True)
    assert (cache.dtype, cache.keys.dtype, parts[0].dtype) == (dtype, storage, dtype)
    tolerance = (16 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps
    actual = torch.cat(parts, 2).float()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(cache.read(1), (k[1].to(dtype), v[1].to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize(("storage", "error"), [(torch.int8, 1 / 254), (E4M3, 1 / 28)], ids=str)
def test_each_token_and_head_has_its_own_scale(storage, error):
    k = torch.randn(1, 2, 7, 64) * torch.logspace(-30, 30, 14).view(2, 7, 1)
    k[0, 0, 3] = 0
    cache = KVCache(1, 7, 2, 64, dtype=torch.float32, storage=storage)
    attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache)
    assert ((cache.read(0)[0] - k).abs() <= 1.001 * error * k.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("paging", [{}, {"page_size": 16}], ids=["contiguous", "paged"])
def test_int8_takes_at_most_55_percent_of_bfloat16(paging):
    def size(**storage):
        cache = KVCache(1, 256, 1, 64, dtype=torch.bfloat16, **paging, **storage)
        return sum(x.nbytes for x in cache.buffers())

    assert size(storage=torch.int8) <= 0.55 * size()


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.float32, torch.uint8),
        (torch.float32, "int8"),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (E4M3, torch.int8),
    ],
)
def test_bad_storage(dtype, storage):
    with pytest.raises(TypeError, match="storage must be"):
        KVCache(1, 8, 1, 8, dtype=dtype, storage=storage)


@pytest.mark.parametrize("storage", [torch.int8, torch.bfloat16], ids=str)
def test_tokens_must_have_the_dtype_and_not_the_storages(storage):
    cache = KVCache(1, 8, 1, 8, dtype=torch.float32, storage=storage)
    with pytest.raises(TypeError, match=r"the cache's dtype, torch\.float32, got torch\.bfloat16"):
        attnfuse_ops.attention(*torch.randn(3, 1, 1, 2, 8).bfloat16(), cache=cache)
    assert cache.lengths == 0


def test_an_fp8_dtype_under_float_queries_points_to_storage():
    cache, x = KVCache(1, 8, 1, 8, dtype=E4M3), torch.randn(1, 1, 2, 8)
    advice = r"dtype=torch\.float32 and storage=torch\.float8_e4m3fn"
    with pytest.raises(TypeError, match=advice):
        attnfuse_ops.attention(x, x, x, cache=cache)
    with pytest.raises(TypeError, match=advice):
        attnfuse_ops.attention(x, x.to(E4M3), x.to(E4M3), descale=(1.0, 2.0, 2.0), cache=cache)


def test_casting_a_model_changes_the_dtype_and_keeps_what_is_stored():
    cache, x = KVCache(1, 8, 1, 8, dtype=torch.float32, storage=E4M3), torch.randn(1, 1, 2, 8)
    attnfuse_ops.attention(x, x, x, cache=cache)
    torch.nn.ModuleList([cache]).to(torch.bfloat16)
    assert "dtype=torch.bfloat16, storage=torch.float8_e4m3fn" in repr(cache)
    attnfuse_ops.attention(*[x.bfloat16()] * 3, cache=cache)
    assert torch.equal(cache.read(0)[0][:, :2], as_stored(x, E4M3, center_of(x))[0].bfloat16())
    assert cache.to("meta", torch.float16).key_scales.is_meta
    assert (cache.dtype, cache.key_scales.dtype) == (torch.float16, torch.float32)


CASTS = {
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "double": lambda x: x.double(),
    "type": lambda x: x.type(torch.float16),
    "there_and_back": lambda x: x.half().double().float(),
    "channels_last": lambda x: x.to(memory_format=torch.channels_last),
    "inference_mode": torch.inference_mode()(lambda x: x.half()),
}


@pytest.mark.parametrize("kind", [{}, {"window": 9}], ids=["contiguous", "window"])
@pytest.mark.parametrize("storage", [None, *STORAGES], ids=str)
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_steps_go_on_after_any_cast(cast, storage, kind):
    q, k, v = torch.randn(3, 2, 2, 6, 8)
    cache = KVCache(2, 8, 2, 8, dtype=torch.float32, storage=storage, **kind)
    attnfuse_ops.attention(q[:, :, :0], k[:, :, :5], v[:, :, :5], cache=cache)
    before, dtype = cache.read(1), cast(torch.nn.Conv2d(1, 1, 1)).weight.dtype
    assert cast(cache).dtype == dtype and cache.lengths.dtype == torch.int64
    keeps_storage = storage is not None and (storage.itemsize == 1 or dtype == torch.float32)
    assert cache.keys.dtype == (storage if keeps_storage else dtype)
    torch.testing.assert_close([x.float() for x in cache.read(1)], before, rtol=2**-8, atol=1e-6)

    q, k, v = (x[:, :, 5:].to(dtype) for x in (q, k, v))
    out = attnfuse_ops.attention(q, k, v, window=(9, 0), cache=cache)
    expected = scaled_dot_product_attention(q[1].double(), *(x.double() for x in cache.read(1)))
    tolerance = 16 * torch.finfo(torch.float32).eps + 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(out[1].double(), expected, rtol=tolerance, atol=tolerance)


def test_a_cache_from_the_meta_device_starts_empty():
    cache = KVCache(64, 8, 1, 8, dtype=torch.float32, storage=torch.int8, window=3, device="meta")
    torch.use_deterministic_algorithms(True)  # Then fresh memory holds the largest integer.
    try:
        cache.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(x.any() for x in cache.buffers())
