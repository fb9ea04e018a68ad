"""Caches that drop what no query can see, and page tables that do."""

import copy

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_ops
from attnfuse_ops import KVCache, SparseMask
from tests.cache.harness import (
    allocated,
    as_on_a_device,
    check_minus_one_behind_the_window,
    over_the_kinds,
    poison,
)

LEFT, LENGTH = 9, 96
STEPS = [3, 40, 1, 1, 16, 17, *[1] * 18]
WINDOW = {"window": (LEFT, 0)}
_generator = torch.Generator().manual_seed(0)
VARIANTS = {
    "narrower": {"window": (2, 0)},
    "alibi": {"alibi": torch.rand(4, generator=_generator)},
    "bias": {"bias": torch.randn(2, 4, 1, LENGTH, generator=_generator)},
    "mask": {"mask": torch.arange(LENGTH) % 3 != 1},
    "score_mod": {"score_mod": lambda score, b, h, i, j: score + j % 5},
    "dropout": {"dropout": 0.5},
    "sdpa": {"backend": "sdpa"},
    "reference": {"backend": "reference"},
}


def tokens(count, batch=2):
    return [torch.randn(batch, heads, count, 8) for heads in (4, 2, 2)]


def new_cache(max_len=LENGTH, batch=2, **options):
    return KVCache(batch, max_len, 2, 8, dtype=torch.float32, **options)


def filled(counts, **options):
    cache = new_cache(window=LEFT, **options)
    for count in counts:
        attnfuse_ops.attention(*tokens(count), cache=cache, **WINDOW)
    return cache


@over_the_kinds
@pytest.mark.parametrize("on_a_device", [False, True])
@pytest.mark.parametrize("name", [*VARIANTS, "sparse"])
def test_it_gives_what_a_whole_cache_gives(name, on_a_device, paging, monkeypatch):
    failures = as_on_a_device(monkeypatch) if on_a_device else []
    caches, options = (
        [new_cache(**paging, window=LEFT), new_cache()],
        WINDOW | VARIANTS.get(name, {}),
    )
    for count in STEPS:
        new, outputs = tokens(count), []
        if name == "sparse":
            options["mask"] = SparseMask.from_dense(torch.rand(count, LENGTH) < 0.7)
        poison(caches[0])
        for cache in caches:
            with torch.random.fork_rng():
                outputs.append(attnfuse_ops.attention(*new, cache=cache, slots=[1, 0], **options))
        torch.testing.assert_close(*outputs)
    assert caches[0].dropped.min() > 64 and not failures


def test_a_window_of_32_needs_three_pages_of_16_at_any_length():
    cache = new_cache(10**9, 1, window=31, page_size=16, num_pages=3)
    q, k, v = tokens(600, 1)
    steps = zip(*(x.split([200, *[1] * 400], 2) for x in (q, k, v)), strict=True)
    actual = torch.cat([attnfuse_ops.attention(*x, window=(31, 0), cache=cache) for x in steps], 2)
    seen = torch.ones(600, 600, dtype=torch.bool).tril().triu(-31)
    torch.testing.assert_close(actual, scaled_dot_product_attention(q, k, v, seen, enable_gqa=True))


@over_the_kinds
def test_neither_memory_nor_a_steps_work_follows_the_length(paging):
    def costs(length):
        cache = filled([32], max_len=2 * length, **paging)
        cache.lengths += length
        cache.dropped += length
        steps = [tokens(count) for count in (1, 5, 40)]
        work = allocated(lambda: [attnfuse_ops.attention(*x, cache=cache, **WINDOW) for x in steps])
        return sum(x.nbytes for x in cache.buffers()), work

    assert costs(2**7) == costs(2**28)


DROPPED = {
    "no_window": lambda x: attnfuse_ops.attention(*tokens(1), causal=True, cache=x),
    "wider": lambda x: attnfuse_ops.attention(*tokens(1), window=(LEFT + 1, 0), cache=x),
    "top_left": lambda x: attnfuse_ops.attention(*tokens(1), align="top_left", cache=x, **WINDOW),
    "old_queries": lambda x: attnfuse_ops.attention(
        tokens(30)[0], *tokens(1)[1:], cache=x, **WINDOW
    ),
    "long_step": lambda x: attnfuse_ops.attention(
        tokens(50)[0], *tokens(20)[1:], cache=x, **WINDOW
    ),
    "rollback": lambda x: x.rollback([0, 30]),
    "fork": lambda x: x.fork(0, 1, 30),
    "accept": lambda x: x.accept([0], x.lengths - x.dropped),
}


@over_the_kinds
@pytest.mark.parametrize("name", DROPPED)
def test_what_needs_dropped_tokens_raises(name, paging):
    cache = filled([60, 1], **paging)
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="dropped"):
        DROPPED[name](cache)
    assert all(map(torch.equal, cache.buffers(), before.buffers()))


def test_how_far_it_can_go_back():
    """Pages of one token leave no slack."""
    for counts, margin, most in (([60], 0, 0), ([60, 16], 0, 16), ([60], 20, 20), ([60, 1], 3, 4)):
        cache = filled(counts, page_size=1, max_rollback=margin)
        cache.rollback(most)
        with pytest.raises(ValueError, match="dropped"):
            cache.rollback(1)
        cache.rollback(cache.lengths)
        assert cache.dropped.tolist() == [0, 0]


@over_the_kinds
def test_max_len_is_still_the_limit(paging):
    cache = filled([90], **paging)
    for count in (7, 20):
        with pytest.raises(ValueError, match="the cache is full"):
            attnfuse_ops.attention(*tokens(count), cache=cache, **WINDOW)


@over_the_kinds
def test_appending_needs_no_window_and_the_last_tokens_can_be_read(paging):
    cache, (q, k, v) = new_cache(window=LEFT, **paging), tokens(50)
    attnfuse_ops.attention(q[:, :, :0], k, v, kv_lens=torch.tensor([50, 2]), cache=cache)
    for actual, x in zip(cache._last(LEFT), (k, v), strict=True):
        assert torch.equal(actual[0], x[0, :, -LEFT:])
        assert torch.equal(actual[1], torch.nn.functional.pad(x[1, :, :2], (0, 0, LEFT - 2, 0)))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"window": -1}, ValueError),
        ({"window": (3, 0)}, TypeError),
        ({"max_rollback": 2}, ValueError),
    ],
)
def test_bad_construction(options, error):
    with pytest.raises(error, match=next(iter(options))):
        new_cache(**options)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize(("queries", "size"), [(1, 3), (1, 16), (40, 5)])
def test_a_users_table_may_hold_minus_one_behind_the_window(queries, size, backend):
    check_minus_one_behind_the_window(backend, queries, size)
