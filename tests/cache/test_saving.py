"""Saved caches, state dicts and pickles."""

import copy
import io
import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_core
import attnfuse_ops
from tests.cache.harness import STORAGES, over_the_kinds, poison


def new_cache(batch=3, max_len=4096, heads=2, **options):
    return attnfuse_ops.KVCache(batch, max_len, heads, 64, dtype=torch.float32, **options)


def filled(length=12, **options):
    """Slot 2 is a fork of slot 0, and slot 1 is empty."""
    cache = new_cache(**options)
    attnfuse_ops.attention(*torch.randn(3, 1, 2, length, 64), window=(7, 0), cache=cache)
    cache.fork(0, 2, length - (cache.window is None))
    return cache


def through_a_file(x, weights_only):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only), file.tell()


def assert_go_on_alike(*caches):
    new = torch.randn(3, 3, 2, 2, 64)
    outputs = [attnfuse_ops.attention(*new, window=(7, 0), cache=x) for x in caches]
    torch.testing.assert_close(*outputs)
    assert torch.equal(*(x.lengths for x in caches))


@over_the_kinds
@pytest.mark.parametrize("storage", [None, *STORAGES], ids=str)
def test_a_state_dict_holds_the_tokens_in_use_and_restores_them(storage, paging):
    cache, other = filled(storage=storage, **paging), filled(30, storage=storage, **paging)
    state, size = through_a_file(cache.state_dict(), weights_only=True)
    assert len(state["keys"]) == (12 if paging else 23) and size < 32_000
    addresses = [x.data_ptr() for x in other.buffers()]
    assert other.load_state_dict(state) == ([], [])
    assert [x.data_ptr() for x in other.buffers()] == addresses
    torch.testing.assert_close(other.read(2), cache.read(2), rtol=0, atol=0)
    assert not paging or other.free_pages() == cache.free_pages()
    assert_go_on_alike(cache, other)


@over_the_kinds
@pytest.mark.parametrize(
    "kind", [{}, {"storage": torch.int8, "window": 7}], ids=["plain", "compact"]
)
def test_a_pickle_holds_the_tokens_in_use(kind, paging):
    cache = filled(**kind, **paging)
    cache.note = "kept"
    with torch.inference_mode():
        twin, size = through_a_file(cache, weights_only=False)
    assert size < 32_000 and (repr(twin), twin.note) == (repr(cache), "kept")
    assert not torch.nn.ModuleList([twin]).state_dict()
    assert_go_on_alike(cache, twin)


def test_empty_caches_and_copies():
    cache = new_cache(page_size=4)
    assert through_a_file(cache, False)[0].free_pages() == cache.num_pages
    assert through_a_file(new_cache(device="meta"), False)[0].keys.is_meta
    assert copy.copy(cache).keys is cache.keys
    cache.load(filled().save([]))
    assert not cache.lengths.any()


def test_a_models_state_dict_has_nothing_of_its_caches():
    model = torch.nn.ModuleDict({"linear": torch.nn.Linear(2, 2), "cache": filled()})
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    model.load_state_dict(model.state_dict(), strict=True)
    model["cache"].load_state_dict({}, strict=True)
    assert model["cache"].lengths.tolist() == [12, 0, 11]


LAYOUTS = [{}, {"page_size": 4}, {"page_size": 3}, {"window": 7, "page_size": 4}]


@pytest.mark.parametrize(("source", "target"), [*itertools.product(LAYOUTS, repeat=2)], ids=str)
def test_it_loads_into_another_layout(source, target):
    cache, other = filled(61, **source), new_cache(max_len=70, **target)
    if "window" in source and "window" not in target:
        with pytest.raises(ValueError, match="that the saved one had dropped"):
            other.load(cache.save())
    else:
        other.load(cache.save())
        assert_go_on_alike(cache, other)


@pytest.mark.parametrize(
    ("window", "length", "sizes"),
    [(1023, 4200, (16, None)), (7, 61, (3, 16, 5)), (7, 64, (1, 50, 4)), (0, 32, (16, 5, 7))],
    ids=str,
)
def test_a_window_loads_into_pages_that_start_elsewhere(window, length, sizes):
    q, k, v = torch.randn(3, 1, 2, length + 70, 64)
    cache = new_cache(1, 5000, window=window, page_size=sizes[0])
    attnfuse_ops.attention(q[:, :, :0], k[:, :, :length], v[:, :, :length], cache=cache)
    dropped = int(cache.dropped)
    for size in sizes[1:]:
        saved, cache = cache.save(), new_cache(1, 5000, window=window, page_size=size)
        poison(cache)
        cache.load(saved)
        assert cache.dropped == dropped
        assert torch.equal(cache.read(0)[0], k[0, :, dropped:length])
    with pytest.raises(ValueError, match="dropped"):
        cache.rollback(length - dropped - window + 1)

    bias = torch.randn(length + 70)  # It counts keys from the start.
    for first, end in itertools.pairwise([length + n for n in (0, 1, 2, 5, 45, 46, 70)]):
        new = (x[:, :, first:end] for x in (q, k, v))
        out = attnfuse_ops.attention(*new, window=(window, 0), bias=bias, cache=cache)
        behind = torch.arange(first, end)[:, None] - torch.arange(length + 70)
        mask = bias.where((behind >= 0) & (behind <= window), -torch.inf)
        torch.testing.assert_close(
            out, scaled_dot_product_attention(q[:, :, first:end], k, v, mask)
        )


@pytest.mark.parametrize("size", [1, 3, 16, 50])
def test_a_shared_prefix_stays_shared_at_any_page_size(size):
    cache = new_cache(page_size=4)
    attnfuse_ops.attention(*torch.randn(3, 1, 2, 200, 64), cache=cache)
    cache.fork(0, [1, 2], [200, 197])
    attnfuse_ops.attention(*torch.randn(3, 2, 2, 3, 64), cache=cache)
    other = new_cache(page_size=size, num_pages=200 // size + 3 * -(-10 // size) + 3)
    other.load(cache.save())
    assert_go_on_alike(cache, other)
    for slot in range(3):
        torch.testing.assert_close(other.read(slot), cache.read(slot), rtol=0, atol=0)


def test_a_sequence_goes_out_and_comes_back_in_another_slot():
    cache = filled(page_size=4, num_pages=5)
    expected, saved = cache.read(2), cache.save(2)
    with pytest.raises(attnfuse_core.OutOfPagesError, match="needs 3, and has 2 free"):
        cache.load(saved, 1)
    cache.free([0, 2])
    cache.load(saved, 1)
    assert cache.lengths.tolist() == [0, 11, 0]
    torch.testing.assert_close(cache.read(1), expected, rtol=0, atol=0)


T = torch.tensor
BAD = {
    "newer": (lambda x: x | {"version": T(3)}, "loads saved caches up to version 2, got 3"),
    "foreign": (lambda x: {"weight": T(0)}, "loads saved caches up to version 2, got None"),
    "storage": (lambda x: filled(storage=torch.int8).save(), "storage, heads, D"),
    "heads": (lambda x: new_cache(heads=1).save(), "storage, heads, D"),
    "batch": (lambda x: new_cache(batch=4).save(), "room for 3 sequences"),
    "long": (lambda x: filled(21).save(), "may hold 20 tokens"),
    "missing": (lambda x: {n: y for n, y in x.items() if n != "starts"}, "damaged"),
    "cut": (lambda x: x | {"keys": x["keys"][1:], "values": x["values"][1:]}, "damaged"),
    "lengths": (lambda x: x | {"lengths": T([13, 0, 11])}, "damaged"),
    "starts": (lambda x: x | {"starts": x["starts"] - 1}, "damaged"),
    "page_size": (lambda x: x | {"page_size": T(0)}, "damaged"),
}


@over_the_kinds
@pytest.mark.parametrize("name", BAD)
def test_what_does_not_fit_changes_nothing(name, paging):
    cache, (spoil, rule) = filled(5, max_len=20, **paging), BAD[name]
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=rule):
        cache.load_state_dict(spoil(filled(page_size=4).save()))
    assert all(map(torch.equal, cache.buffers(), before.buffers()))
