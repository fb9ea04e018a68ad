"""Forks, accepted paths and the counting of pages. state_machine.py mixes them at random."""

import copy
import pickle

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from tests.cache.harness import as_on_a_device, over_the_kinds


def add(cache, count, slots):
    k = torch.randn(len(slots), 2, count, 8)
    attnfuse_ops.attention(k[:, :, :0], k, -k, cache=cache, slots=slots)
    return k


def new_cache(**options):
    return attnfuse_ops.KVCache(4, 64, 2, 8, dtype=torch.float32, **options)


def test_forks_share_pages_until_they_write():
    cache = new_cache(page_size=4, num_pages=12)
    prefix = add(cache, 22, [0])[0]
    cache.fork(0, [1, 2, 3], [22, 18, 16])
    assert cache.free_pages() == 6
    # The last of the longest writes on in place, two copy their last page, and one starts a page.
    assert cache.pages_needed(1) == 3
    new = add(cache, 1, [0, 1, 2, 3])
    assert cache.free_pages() == 3
    for slot, length in enumerate([22, 22, 18, 16]):
        assert torch.equal(cache.read(slot)[0], torch.cat([prefix[:, :length], new[slot]], 1))
    cache.free([0, 1, 2])
    assert cache.free_pages() == 7


def test_a_long_step_of_a_window_keeps_sharing_its_prefix():
    cache = new_cache(page_size=4, num_pages=16, window=60)
    add(cache, 40, [0])
    cache.fork(0, 1)
    add(cache, 20, [1])
    assert cache.free_pages() == 1


def test_running_out_gives_true_counts_and_changes_nothing():
    cache = new_cache(page_size=4, num_pages=7)
    add(cache, 18, [0])
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="out of pages: it needs 5, and has 2 free") as caught:
        add(cache, 9, [0, 2])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.needed, error.free) == (attnfuse_core.OutOfPagesError, 5, 2)
    assert all(map(torch.equal, cache.buffers(), before.buffers()))


@over_the_kinds
def test_a_path_moves_up_and_a_fork_of_the_tree_keeps_all_of_it(paging):
    cache = new_cache(**paging)
    k = add(cache, 13, [0])[0]
    cache.fork(0, 1)
    cache.accept([0, 1, 3, 6], 7, slots=0)
    assert torch.equal(cache.read(0)[1], -k[:, [*range(6), 6, 7, 9, 12]])
    assert torch.equal(cache.read(1)[0], k)


BAD = {
    "source": (lambda x: x.fork(4, 1), "source must lie"),
    "target": (lambda x: x.fork(0, -1, 2), "target must be distinct"),
    "same_target": (lambda x: x.fork([0, 1], [2, 2]), "target must be distinct"),
    "long_fork": (lambda x: x.fork(0, 1, 7), "tokens must lie"),
    "negative_fork": (lambda x: x.fork(0, 1, -1), "tokens must lie"),
    "past_the_tree": (lambda x: x.accept([3], 3, [0]), "path must"),
    "gap": (lambda x: x.accept([-1, 1], 3, [0]), "path must"),
    "growth": (lambda x: x.accept([0, 0], 1, [0]), "path must"),
    "large_tree": (lambda x: x.accept([0], 7, [0]), "tokens must lie"),
    "same_slot": (lambda x: x.accept([1], 2, [0, 0]), "slots must be distinct"),
}


@over_the_kinds
@pytest.mark.parametrize("name", BAD)
def test_bad_values_change_nothing(name, paging, monkeypatch):
    cache, (call, rule) = new_cache(**paging), BAD[name]
    add(cache, 6, [0, 1])
    before = cache.save()
    with pytest.raises(ValueError, match=rule):
        call(cache)
    failures = as_on_a_device(monkeypatch)
    call(cache)
    assert failures[0].startswith(rule)
    torch.testing.assert_close(cache.save(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda x: x.fork([0, 1, 2], [2, 3]), r"source must be an int or have shape \(2,\)"),
        (lambda x: x.accept([[0], [0]], 1, [0]), "path must have shape"),
        (lambda x: x.pages_needed([1] * 5), "room for 4 sequences"),
        (lambda x: x.pages_needed(65), "take no sequence past 64"),
        (lambda x: new_cache(window=3).pages_needed(1), "needs a paged cache"),
    ],
)
def test_bad_counts(call, rule):
    with pytest.raises(ValueError, match=rule):
        call(new_cache(page_size=4))


@over_the_kinds
def test_no_slots_and_no_path(paging):
    cache = new_cache(**paging)
    add(cache, 6, [0])
    cache.fork(0, [])
    cache.accept([0], 1, [])
    cache.accept([], 2, 0)
    assert cache.lengths.tolist() == [4, 0, 0, 0]
    assert not paging or cache.pages_needed(1, []) == 0
