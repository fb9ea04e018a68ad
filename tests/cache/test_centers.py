"""8-bit caches of keys that have a large constant part, against torch on the keys as given."""

import copy
import io

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_export
import attnfuse_ops
from attnfuse_ops import KVCache
from tests.cache.harness import (
    CONSTANT_VARIANTS,
    as_on_a_device,
    as_stored,
    check_a_constant_part,
    with_a_constant_part,
)

KINDS = {"contiguous": {}, "paged": {"page_size": 4}, "window": {"window": 20}}
over_the_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
over_the_storages = pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn], ids=str)
VARIANTS = CONSTANT_VARIANTS | {
    "program": {"score_mod": lambda s, b, h, i, j: 20 * (s / 20).tanh()},
    "function": {"score_mod": lambda s, b, h, i, j: 20 * torch.special.i0e(s / 99) + s.asinh()},
}


def new_cache(storage=torch.int8, batch=2, **kind):
    return KVCache(batch, 200, 2, 64, dtype=torch.float32, storage=storage, **kind)


def draw(tokens, batch=2):
    q, k, v = torch.randn(3, batch, 2, tokens, 64)
    return q, with_a_constant_part(k), v


def append(cache, k, **call):
    attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, **call)


def assert_holds(cache, slot, k):
    """Without a center, the error would be up to 0.5."""
    held = cache.read(slot)[0]
    assert cache.lengths[slot] == k.shape[1]
    torch.testing.assert_close(held, k[:, -held.shape[1] :], rtol=0, atol=0.03)


@over_the_storages
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("steps", [[40, 5, 1, 1], [1] * 12], ids=["prompt", "tokens"])
def test_outputs_and_lse(steps, variant, storage):
    check_a_constant_part(None, storage, steps, torch.float32, variant=variant)


@over_the_kinds
@pytest.mark.parametrize("dim", [64, 36])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_layout_of_memory(dtype, backend, dim, kind):
    check_a_constant_part(backend, torch.int8, [40, 2, 1], dtype, dim=dim, **kind)


@pytest.mark.parametrize("queries", range(1, 10))
def test_each_query_of_a_decoding_step_gets_its_own_share(queries):
    (q, k, v), cache = draw(200), new_cache()
    out, lse = attnfuse_ops.attention(q[:, :, :queries], k, v, cache=cache, return_lse=True)
    k, v = (torch.stack(x).double() for x in zip(cache.read(0), cache.read(1), strict=True))
    scores = q[:, :, :queries].double() @ k.mT / 8
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())
    torch.testing.assert_close(out, (scores.softmax(-1) @ v).float())


@over_the_kinds
@pytest.mark.parametrize("on_a_device", [False, True])
def test_packed_sequences_begin_at_different_steps(on_a_device, kind, monkeypatch):
    failures = as_on_a_device(monkeypatch) if on_a_device else []
    k, cache, starts = draw(40, 3)[1], new_cache(batch=3, **kind), [0, 0, 0]
    for counts in ([0, 0, 0], [2, 0, 0], [1, 20, 0], [0, 1, 1], [30, 3, 5]):
        new = torch.cat([x[:, a : a + n] for x, a, n in zip(k, starts, counts, strict=True)], 1)
        new, offsets = new.transpose(0, 1), torch.tensor([0, *counts]).cumsum(0)
        call = {"layout": "thd", "window": (20, 0), "cu_seqlens_q": offsets, "slots": [2, 0, 1]}
        attnfuse_ops.attention(new, new, new, cache=cache, **call)
        starts = [a + n for a, n in zip(starts, counts, strict=True)]
    for slot, x, end in zip([2, 0, 1], k, starts, strict=True):
        assert_holds(cache, slot, x[:, :end])
    assert not failures


@over_the_kinds
def test_a_center_goes_with_its_sequence(kind):
    k, cache = draw(12)[1], new_cache(**kind)
    append(cache, k[:, :, :6])
    cache.reorder([1, 0])
    append(cache, k.flip(0)[:, :, 6:9])
    assert_holds(cache, 0, k[1, :, :9])

    cache.fork(0, 1, 4)
    cache.accept([2, 1], 9, slots=0)  # Its first token goes.
    append(cache, k[[1, 1], :, 9:])
    assert_holds(cache, 0, k[1, :, [2, 1, 9, 10, 11]])
    assert_holds(cache, 1, k[1, :, [0, 1, 2, 3, 9, 10, 11]])

    other, saved = new_cache(page_size=3), cache.save(1)
    append(other, -k)
    other.load(saved, 0)
    torch.save(other, file := io.BytesIO())
    other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    append(other, k[1:, :, :2], slots=0)
    assert_holds(other, 0, k[1, :, [0, 1, 2, 3, 9, 10, 11, 0, 1]])
    assert_holds(other, 1, -k[1])


@over_the_kinds
@pytest.mark.parametrize(
    "empty", [KVCache.reset, lambda x: x.free([0, 1]), lambda x: x.rollback(5)], ids="rfb"
)
def test_an_emptied_slot_takes_a_new_center(empty, kind):
    k, cache = draw(5)[1], new_cache(**kind)
    append(cache, k)
    empty(cache)
    append(cache, -k)
    assert_holds(cache, 1, -k[1])


def test_chunks_of_a_prompt_are_stored_as_the_whole_is():
    k, whole, chunked = draw(30)[1], new_cache(), new_cache()
    append(whole, k)
    for chunk in k.split([4, 1, 25], dim=2):
        append(chunked, chunk)
    assert all(map(torch.equal, whole.buffers(), chunked.buffers()))


@pytest.mark.parametrize("odd", [1000.0, 0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("token", range(4))
def test_one_odd_key_does_not_spoil_the_center(token, odd):
    (q, k, v), cache = draw(30), new_cache()
    k[:, :, token], mask = odd, torch.arange(30) != token
    out = attnfuse_ops.attention(q, k, v, mask=mask, cache=cache)
    exact = scaled_dot_product_attention(q.double(), k[:, :, mask].double(), v[:, :, mask].double())
    assert (out - exact).norm() < 0.015 * exact.norm()


def rotated(k):
    angles = torch.arange(k.shape[2])[:, None] * 100.0 ** -torch.linspace(0, 1, 32)
    turned = torch.complex(*k.chunk(2, dim=3)) * torch.polar(torch.ones(()), angles)
    return torch.cat([turned.real, turned.imag], dim=3)


ORDINARY = {
    "noise": lambda k: k,
    "outlier_first": lambda k: k * (1 + 99 * (torch.arange(99) == 0))[:, None],
    "rotary": lambda k: rotated(with_a_constant_part(k)),
    "drifting": lambda k: k + torch.linspace(50, -50, 99)[:, None],
}


@over_the_storages
@pytest.mark.parametrize("first", [1, 60])
@pytest.mark.parametrize("make", ORDINARY.values(), ids=ORDINARY)
def test_other_keys_lose_no_more_than_without_a_center(make, first, storage):
    k, cache = make(torch.randn(2, 2, 99, 64)), new_cache(storage)
    for chunk in k.split([first, 99 - first], dim=2):
        append(cache, chunk)
    assert (cache.read(1)[0] - k[1]).norm() <= (as_stored(k[1], storage) - k[1]).norm()


class Step(torch.nn.Module):
    def __init__(self, **kind):
        super().__init__()
        self.cache = new_cache(**kind)

    def forward(self, q, k, v):
        return attnfuse_ops.attention(q, k, v, window=(20, 0), softcap=30.0, cache=self.cache)


TRACERS = {
    "compile": lambda x, new: torch.compile(x, fullgraph=True, backend="aot_eager"),
    "export": lambda x, new: torch.export.export(x, new).run_decompositions().module(),
    "decompose": lambda x, new: attnfuse_export.decompose(torch.export.export(x, new)).module(),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_traced_step_finds_the_center_when_it_runs(trace):
    eager = Step(page_size=4)
    traced = trace(copy.deepcopy(eager), tuple(torch.randn(2, 2, 2, 64) for _ in "qkv"))
    for new in zip(*(x.split(2, dim=2) for x in draw(6)), strict=True):
        new = [x.contiguous() for x in new]
        torch.testing.assert_close(traced(*new), eager(*new), rtol=1e-4, atol=1e-4)
