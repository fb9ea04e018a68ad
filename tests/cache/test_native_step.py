"""The CPU backend's kernel for a whole step, against torch's operators doing the same."""

import copy
import sys
from unittest import mock

import pytest
import torch

import attnfuse_ops
from attnfuse_ops.cache import step
from attnfuse_ops.runtime import tally
from attnfuse_ops.runtime.running import kernels_in_profile
from tests.cache.harness import KINDS, STORAGES, steps_bound_by
from tests.cache.state_machine import Machine

T = torch.tensor
CACHES = KINDS | {
    "int8": {"storage": torch.int8},
    "dry_pool": {"page_size": 4, "num_pages": 9},
    "odd_pages": {"page_size": 3, "storage": torch.bfloat16},
    "float16_window": {"storage": torch.float16, "window": 7},
    "e4m3_window": {"storage": torch.float8_e4m3fn, "window": 5, "max_rollback": 2, "page_size": 2},
    "dry_window": {"window": 7, "page_size": 4, "num_pages": 9},
}
over_the_caches = pytest.mark.parametrize("kind", CACHES.values(), ids=CACHES)


def state(cache):
    """What counts: every bit of the tokens held, and the pages that hold them."""
    store = cache._store()
    held = [-(-n // store.page_size) for n in store.held.tolist()]
    pages = [] if cache.table is None else [cache.table[x, :n].tolist() for x, n in enumerate(held)]
    tokens = [[x.numpy().tobytes() for x in cache.read(n)] for n in range(cache.batch)]
    return cache.lengths.tolist(), cache.window and cache.dropped.tolist(), pages, tokens


def without_operators():
    return mock.patch.object(step, "place", side_effect=AssertionError("torch placed the tokens"))


def python_functions(call, *inputs, **arguments):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call(*inputs, **arguments)
    finally:
        sys.setprofile(None)
    return names


@over_the_caches
@pytest.mark.parametrize("slots", [None, T([2, 0])], ids=["first", "slots"])
def test_a_warm_step_at_a_new_length_enters_three_python_functions(slots, kind):
    layers = [attnfuse_ops.KVCache(3, 99, 2, 8, dtype=torch.float32, **kind) for _ in range(2)]
    call = {"window": (kind.get("window"), 0), "slots": slots}
    for length in range(15):
        for cache in layers:
            new = [torch.randn(2, heads, 1, 8) for heads in (4, 2, 2)]
            names = python_functions(attnfuse_ops.attention, *new, cache=cache, **call)
            assert len(names) <= 3 or not length, names
    assert layers[1].lengths.sum() == 30


@pytest.mark.sweep(each=["kind"])
@pytest.mark.parametrize("seed", range(4))
@over_the_caches
def test_random_work_takes_the_pages_and_stores_the_bits_that_torch_does(kind, seed):
    def history():
        machine = Machine(seed, **kind)
        return machine.run(120, state), machine.refused

    actual = history()
    with steps_bound_by(None):
        assert actual == history()


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_tokens_are_rounded_as_torch_rounds_them(storage):
    codes = torch.arange(-128, 128).to(torch.int8)
    codes = codes.view(storage if storage.itemsize == 1 else torch.int8).float().nan_to_num()
    codes = codes.clamp(-codes.max()).sort().values
    k = torch.randn(2, 3, 40, 511) * torch.logspace(-44, 37, 40)[:, None]
    k[0, 0, 0] = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])  # Its scale is 1.
    k[0, 0, 1], k[0, 0, 2, 300], k[0, 0, 3, 5] = 0, torch.nan, -torch.inf
    k[1] = torch.randn(3, 40, 511) + 9 * torch.randn(3, 1, 511)
    k = k.mT.contiguous().mT
    ours, theirs = (
        attnfuse_ops.KVCache(2, 40, 3, 511, dtype=k.dtype, storage=storage) for _ in "ab"
    )
    with without_operators():
        attnfuse_ops.attention(k[:, :, :0], k, -k, cache=ours)
    with steps_bound_by(None):
        attnfuse_ops.attention(k[:, :, :0], k, -k, cache=theirs)
    for slot in range(2):
        torch.testing.assert_close(
            ours.read(slot), theirs.read(slot), rtol=0, atol=0, equal_nan=True
        )


WEIGHTS = torch.linspace(-1, 1, 99)
VARIANTS = {
    "mask": {"mask": torch.arange(60) % 3 != 1},
    "bias": {"bias": WEIGHTS[:70].expand(2, 1, 3, 70)},
    "sinks_and_alibi": {"sinks": T([0.0, 1]).double(), "alibi": T([0.5, 0.1]), "softcap": 2.0},
    "score_mod": {"score_mod": lambda score, b, h, q, k: score + WEIGHTS[k] * q},
    "dropout": {"dropout": 0.3},
    "ragged": {"kv_lens": T([3, 1]), "slots": T([2, 0]).int()},
}


@pytest.mark.parametrize("kind", ["contiguous", "paged", "e4m3_window"])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_it_takes_every_variant(variant, kind):
    ours = attnfuse_ops.KVCache(3, 99, 2, 8, dtype=torch.float32, **CACHES[kind])
    theirs, steps = copy.deepcopy(ours), torch.randn(9, 3, 2, 2, 3, 8)
    call = variant | {"window": (ours.window, 0), "return_lse": True}

    def decode(cache):
        torch.manual_seed(0)
        return [attnfuse_ops.attention(*new, cache=cache, **call) for new in steps]

    with without_operators():
        actual = decode(ours)
    with steps_bound_by(None):
        torch.testing.assert_close(actual, decode(theirs))
    assert state(ours) == state(theirs)


def test_a_profile_and_a_tally_see_each_step():
    cache, new = attnfuse_ops.KVCache(1, 9, 1, 8, dtype=torch.float32), torch.randn(3, 1, 1, 1, 8)
    with without_operators():
        attnfuse_ops.attention(*new, cache=cache)
        with torch.profiler.profile() as profile:
            for _ in range(2):
                attnfuse_ops.attention(*new, cache=cache)
        totals = tally.start()
        for _ in range(3):
            attnfuse_ops.attention(*new, cache=cache)
        tally.stop(totals)
    assert [(name, n) for (name, _), n in kernels_in_profile(profile).items()] == [("cpu", 2)]
    assert [(kind.backend, total.calls) for kind, total in totals.items()] == [("cpu", 3)]


def test_a_warm_step_follows_buffers_that_were_replaced():
    cache, new = attnfuse_ops.KVCache(1, 9, 1, 8, dtype=torch.float32), torch.randn(3, 1, 1, 1, 8)
    attnfuse_ops.attention(*new, cache=cache)
    cache.keys = cache.keys.mT.contiguous().mT
    attnfuse_ops.attention(*new, cache=cache)
    assert torch.equal(cache.read(0)[0], new[1, 0].expand(1, 2, 8))
    cache.values = cache.values[:, :, :2]
    with pytest.raises(ValueError, match="those of one KVCache"):
        attnfuse_ops.attention(*new, cache=cache)
