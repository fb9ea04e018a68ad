"""A call's work follows its tokens and the sequences held, as its allocations show."""

import pytest
import torch

import attnfuse_ops
from tests.cache.harness import allocated, as_on_a_device, over_the_kinds


def work(cache, slots):
    """A prompt, a token, and all that manages sequences."""
    for count in (3, 1):
        attnfuse_ops.attention(*torch.randn(3, len(slots), 1, count, 1), cache=cache, slots=slots)
    if cache.page_size:
        cache.free_pages()
    cache.rollback(torch.zeros(cache.batch, dtype=torch.int64))
    cache.free(slots)


@over_the_kinds
@pytest.mark.parametrize("on_a_device", [False, True])
def test_it_is_linear_in_the_batch(on_a_device, paging, monkeypatch):
    if on_a_device:
        as_on_a_device(monkeypatch)

    def cost(batch):
        cache = attnfuse_ops.KVCache(batch, 8, 1, 1, dtype=torch.float32, **paging)
        return allocated(lambda: work(cache, torch.randperm(batch)))

    assert 0 < cost(2000) <= 11 * cost(200)


@pytest.mark.parametrize("on_a_device", [False, True])
def test_the_pool_costs_nothing(on_a_device, monkeypatch):
    if on_a_device:
        as_on_a_device(monkeypatch)

    def cost(pages):
        cache = attnfuse_ops.KVCache(17, 8, 1, 1, dtype=torch.float32, page_size=2, num_pages=pages)
        cache.table[16, 0], cache.lengths[16] = pages - 1, 1  # as left by a pool that was once full
        return allocated(lambda: work(cache, torch.arange(16)))

    assert 0 < cost(100_000) == cost(1000)


def test_a_long_sequence_costs_its_own_pages_and_not_as_many_for_every_slot():
    def cost(length):
        cache = attnfuse_ops.KVCache(
            200, 4000, 1, 1, dtype=torch.float32, page_size=2, num_pages=4000
        )
        k = torch.randn(1, 1, length, 1)
        attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, slots=199)
        return allocated(lambda: work(cache, torch.arange(100)))

    assert cost(4000) - cost(2) < 2000 * 200 * 8 / 2  # half of one copy of the table
