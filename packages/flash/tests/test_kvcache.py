"""`flash_attn_with_kvcache` against each sequence's tokens, held in a list."""

import pytest
import torch
from torch.testing import assert_close

import attnfuse_core
from attnfuse_flash import flash_attn_with_kvcache
from packages.flash.tests import by_the_book
from packages.flash.tests.by_the_book import SCORES

ROOM, BLOCK = 24, 4
LENGTHS, LEFT = torch.tensor([11, 0, 20]).int(), torch.tensor([3, 0, 19]).int()
ROWS = torch.tensor([4, 0, 2]).int()
TABLE = torch.randperm(18, generator=torch.Generator().manual_seed(0)).view(3, 6).int()
ANGLE = by_the_book.angles(ROOM, 6)
ROTARY = {"rotary_cos": ANGLE.cos(), "rotary_sin": ANGLE.sin()}
STORES = {
    "own_rows": {},
    "cache_batch_idx": {"cache_batch_idx": ROWS},
    "block_table": {"block_table": TABLE},
    "cache_leftpad": {"cache_leftpad": LEFT},
    "leftpad_of_other_rows": {"cache_batch_idx": ROWS, "cache_leftpad": LEFT},
}


def stored(sequences, options):
    """A cache of NaN, with each sequence's tokens from its start on."""
    cache = torch.full(
        (18, BLOCK, 2, 16) if "block_table" in options else (5, ROOM, 2, 16), torch.nan
    )
    for b, tokens in enumerate(sequences):
        for n in range(options.get("cache_leftpad", [0] * 3)[b], len(tokens)):
            if "block_table" in options:
                cache[TABLE[b, n // BLOCK], n % BLOCK] = tokens[n]
            else:
                cache[options.get("cache_batch_idx", range(3))[b], n] = tokens[n]
    return cache


def check(options, queries=3, new=3, cache_seqlens=LENGTHS, function=flash_attn_with_kvcache):
    torch.manual_seed(0)
    lengths = (torch.zeros(3).int() + (ROOM if cache_seqlens is None else cache_seqlens)).tolist()
    keys, values = ([torch.randn(n, 2, 16) for n in lengths] for _ in "kv")
    q, (k, v) = torch.randn(3, queries, 4, 16), torch.randn(2, 3, new, 2, 16)
    caches = stored(keys, options), stored(values, options)
    appended = (k, v) if new else ()
    out, lse = function(
        q, *caches, *appended, cache_seqlens=cache_seqlens, return_softmax_lse=True, **options
    )

    for b, n in enumerate(lengths):
        q_b, k_b = q[b], k[b]
        if "rotary_cos" in options:
            in_order = options.get("causal") or "window_size" in options
            interleaved = options.get("rotary_interleaved", True)
            q_b = by_the_book.turn(q_b, ANGLE[n : n + (queries if in_order else 1)], interleaved)
            k_b = by_the_book.turn(k_b, ANGLE[n : n + new], interleaved)
        keys[b], values[b] = torch.cat([keys[b], k_b]), torch.cat([values[b], v[b]])
        start = options.get("cache_leftpad", [0] * 3)[b]
        expected = by_the_book.attend(q_b, keys[b][start:], values[b][start:], b, **options)
        assert_close((out[b], lse[b]), expected, rtol=2e-5, atol=2e-5)
    assert_close(caches, (stored(keys, options), stored(values, options)), equal_nan=True)


@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_it_appends_and_attends(store, scores):
    check(store | scores)


@pytest.mark.parametrize(("queries", "new"), [(1, 1), (1, 0), (5, 0), (2, 4)])
@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_any_numbers_of_queries_and_new_tokens(store, queries, new):
    check(store | {"causal": True}, queries, new)


@pytest.mark.parametrize(("cache_seqlens", "new"), [(20, 2), (20, 0), (None, 0)])
@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_one_length_for_all(store, cache_seqlens, new):
    check(store, 2, new, cache_seqlens)


@pytest.mark.parametrize("interleaved", [{}, {"rotary_interleaved": False}], ids=["gptj", "neox"])
@pytest.mark.parametrize("scores", ["plain", "causal", "left_window"])
@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_rotary(store, scores, interleaved):
    check(store | SCORES[scores] | ROTARY | interleaved)


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize("store", ["own_rows", "block_table", "leftpad_of_other_rows"])
def test_it_compiles_whole_and_once(store):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    options = STORES[store] | ROTARY | {"causal": True}
    check(options, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(options, cache_seqlens=LENGTHS + 1, function=compiled)


def test_it_has_no_gradients_and_leaves_the_lengths_to_its_caller():
    x, lengths = torch.ones(3, 1, 2, 16, requires_grad=True), LENGTHS.clone()
    k_cache, v_cache = torch.zeros(2, 3, ROOM, 2, 16)
    out = flash_attn_with_kvcache(x, k_cache, v_cache, x, x, cache_seqlens=lengths)
    assert not (out.requires_grad or k_cache.requires_grad)
    assert torch.equal(lengths, LENGTHS)


NEW = torch.ones(3, 2, 2, 16)
BAD = {
    "num_splits must be an int": {"num_splits": 1.0},
    "k needs v": {"v": None},
    "v needs k": {"k": None},
    "k needs cache_seqlens": {"cache_seqlens": None},
    "rotary_cos needs rotary_sin": {"rotary_cos": ANGLE},
    "rotary_cos needs k": {**ROTARY, "k": None, "v": None},
    "cos must cover each position": {"rotary_cos": ANGLE[:21], "rotary_sin": ANGLE[:21]},
    "must leave the cache room.*23": {"cache_seqlens": LENGTHS + 3},
    "must leave the cache room.*-2": {"cache_seqlens": LENGTHS - 2},
    "cache_seqlens must have dtype": {"cache_seqlens": LENGTHS.float()},
    "cache_seqlens must be an int": {"cache_seqlens": 2.0},
    r"cache_seqlens must have shape \(batch\), batch = 3": {"cache_seqlens": LENGTHS[:2]},
    "cache_leftpad must have shape": {"cache_leftpad": LEFT[:1]},
    "must name blocks or rows.*-1": {"cache_batch_idx": ROWS - 1},
    "must name blocks or rows.*5": {"block_table": ROWS[:, None] + 1},
    "must name blocks or rows.*-1, -1": {
        "block_table": torch.tensor([[0, -1]] * 3),
        "cache_seqlens": ROOM,
    },
    "cache_batch_idx must be None with": {"cache_batch_idx": ROWS, "block_table": TABLE},
    "v must have shape": {"v": NEW[:, :1]},
    "v must be torch.float32": {"v": NEW.half()},
    "k_cache must have q's 6 rows": {"q": NEW.repeat(2, 1, 1, 1)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_writes_nothing(message):
    k_cache, v_cache = caches = torch.zeros(2, 5, ROOM, 2, 16)
    call = {"q": NEW, "k": NEW, "v": NEW, "cache_seqlens": LENGTHS} | BAD[message]
    with pytest.raises((attnfuse_core.UnsupportedError, TypeError, ValueError), match=message):
        flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **call)
    assert not caches.any()
