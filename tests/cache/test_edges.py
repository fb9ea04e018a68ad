"""Bad input, refusals, and steps of odd shapes."""

import copy
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import attnfuse_ops
from attnfuse_core import UnsupportedError
from attnfuse_ops import KVCache
from attnfuse_ops.cache import attention_cached, step
from tests.cache.harness import as_on_a_device, over_the_kinds, steps_bound_by

T = torch.tensor


def filled(paging, max_len=10):
    cache = KVCache(3, max_len, 2, 8, dtype=torch.float32, **paging)
    attnfuse_ops.attention(*torch.randn(3, 2, 2, 5, 8), cache=cache)
    return cache


def assert_same(cache, before):
    torch.testing.assert_close(list(cache.buffers()), list(before.buffers()), rtol=0, atol=0)


def qkv(*shape, **settings):
    return dict(zip("qkv", torch.randn(3, *shape, **settings), strict=True))


BAD_STEPS = {
    "full": (qkv(2, 2, 6, 8), ValueError, r"full: a sequence may hold 10 tokens, got \[11, 11\]"),
    "dtype": (qkv(2, 2, 1, 8, dtype=torch.half), TypeError, "the cache's dtype"),
    "device": (qkv(2, 2, 1, 8, device="meta"), (ValueError, RuntimeError), "device"),
    "heads": (qkv(2, 1, 1, 8), ValueError, "kv_heads"),
    "head_dim": ({"v": torch.randn(2, 2, 1, 4)}, ValueError, "v_head_dim"),
    "batch": (qkv(4, 2, 1, 8), ValueError, "room for 3 sequences"),
    "same_slot": ({"slots": T([1, 1])}, ValueError, "distinct"),
    "high_slot": ({"slots": T([0, 3])}, ValueError, "between 0 and 2"),
    "low_slot": ({"slots": T([0, -1])}, ValueError, "between 0 and 2"),
    "few_slots": ({"slots": T([0])}, ValueError, "slots must have shape"),
    "float_slots": ({"slots": T([0.0, 1.0])}, TypeError, "slots must have dtype"),
    "same_listed": ({"slots": [1, 1]}, ValueError, "distinct"),
    "one_for_two": ({"slots": 1}, ValueError, "slots must have shape"),
    "listed_floats": ({"slots": [0.0, 1.0]}, TypeError, "slots must hold integers"),
    "listed_bools": ({"slots": [True, False]}, TypeError, "slots must hold integers"),
    "set_of_slots": ({"slots": {0, 1}}, TypeError, "slots must be an int, or a sequence"),
    "huge_slot": ({"slots": [0, 2**70]}, TypeError, "slots must be an int, or a sequence"),
    "no_cache": ({"slots": T([0, 1]), "cache": None}, ValueError, "slots needs a cache"),
    "other_cache": ({"cache": {}}, TypeError, "must be an attnfuse.KVCache"),
    "lens": ({"kv_lens": T([2, 0])}, ValueError, "between 0 and 1"),
    "short_mask": ({"mask": torch.ones(5, dtype=torch.bool)}, ValueError, "span the cached keys"),
    "bias_heads": ({"bias": torch.ones(3, 1, 6)}, ValueError, "bias must broadcast"),
    "mask_dtype": ({"mask": torch.ones(6)}, TypeError, "mask must have dtype"),
    "pages": ({"page_table": T([[0], [1]])}, ValueError, "pages of its own"),
    "layout": ({"layout": "hbsd"}, ValueError, "layout must be"),
    "refused": ({"backend": "sdpa", "softcap": 1.0}, UnsupportedError, "softcap"),
    "grad": ({"sinks": torch.ones(2, requires_grad=True)}, UnsupportedError, "no gradients"),
}


@over_the_kinds
@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_bad_step_raises_before_it_writes(name, paging):
    cache = filled(paging)
    attnfuse_ops.attention(
        **qkv(2, 2, 1, 8), kv_lens=T([0, 0]), cache=cache
    )  # Checks are remembered.
    before, (changes, error, message) = copy.deepcopy(cache), BAD_STEPS[name]
    for function in (attnfuse_ops.attention, attnfuse_ops.attention, attnfuse_ops.explain):
        with pytest.raises(error, match=message):
            function(**qkv(2, 2, 1, 8) | {"cache": cache} | changes)
    assert_same(cache, before)


@over_the_kinds
@pytest.mark.parametrize("name", ["full", "same_slot", "high_slot", "low_slot", "short_mask"])
def test_on_a_device_a_bad_step_asserts_and_adds_nothing(name, paging, monkeypatch):
    cache = filled(paging)
    before, failures = copy.deepcopy(cache), as_on_a_device(monkeypatch)
    attnfuse_ops.attention(**qkv(2, 2, 1, 8) | BAD_STEPS[name][0], cache=cache, backend="reference")
    assert len(failures) == 1
    for slot in range(3):
        torch.testing.assert_close(cache.read(slot), before.read(slot), rtol=0, atol=0)


@over_the_kinds
def test_a_step_whose_kernel_fails_does_not_count(paging):
    cache = filled(paging)
    with (
        steps_bound_by(None),
        mock.patch.object(step, "forward_on", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        attnfuse_ops.attention(**qkv(2, 2, 4, 8), cache=cache)
    short = torch.zeros(7)
    for slots in (None, T([1, 0])):
        with pytest.raises(IndexError):
            attnfuse_ops.attention(
                **qkv(2, 2, 4, 8), cache=cache, slots=slots, score_mod=lambda *at: short[at[4]]
            )
    assert cache.lengths.tolist() == [5, 5, 0]


def test_pages_are_shared_until_written_and_come_back():
    cache = filled({"page_size": 4, "num_pages": 4})
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="out of pages"):
        attnfuse_ops.attention(**qkv(1, 2, 1, 8), cache=cache, slots=T([2]))
    assert_same(cache, before)
    cache.reorder([0, 0, 0])
    assert cache.free_pages() == 2
    attnfuse_ops.attention(**qkv(3, 2, 1, 8), cache=cache)  # Two move to copies of the last page.
    assert cache.free_pages() == 0
    cache.rollback(2)
    assert cache.free_pages() == 3
    cache.free(T([0, 2]))
    assert cache.free_pages() == 3
    cache.free(1)
    assert cache.free_pages() == 4


@over_the_kinds
@pytest.mark.parametrize(
    ("method", "argument", "error"),
    [
        ("free", [0, 3], ValueError),
        ("free", -1, ValueError),
        ("free", T([True, False, True]), TypeError),
        ("free", "all", TypeError),
        ("reorder", [0, 1], ValueError),
        ("reorder", [1, 0, 3], ValueError),
        ("rollback", [1, 6, 0], ValueError),
        ("rollback", -1, ValueError),
        ("rollback", [1, 1], ValueError),
        ("rollback", 0.5, TypeError),
        ("read", 3, ValueError),
    ],
)
def test_bad_management_changes_nothing(method, argument, error, paging):
    cache = filled(paging)
    before = copy.deepcopy(cache)
    with pytest.raises(error, match="must"):
        getattr(cache, method)(argument)
    assert_same(cache, before)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"max_len": 0}, ValueError),
        ({"batch": 2.0}, TypeError),
        ({"dtype": torch.int8}, TypeError),
        ({"page_size": 0}, ValueError),
        ({"num_pages": 4}, ValueError),
    ],
)
def test_bad_construction(changes, error):
    sizes = {"batch": 2, "max_len": 8, "kv_heads": 2, "head_dim": 8, "dtype": torch.float32}
    with pytest.raises(error, match=next(iter(changes))):
        KVCache(**sizes | changes)


def test_the_op_checks_a_store_that_no_cache_made():
    store, new = filled({"page_size": 4})._store(), [*qkv(2, 2, 1, 8).values(), []]
    with pytest.raises(ValueError, match="those of one KVCache"):
        attention_cached(*store._replace(max_len=99)[:5], None, *new)
    with pytest.raises(ValueError, match="its own pages"):
        attention_cached(*store._replace(table=store.table + 99)[:5], None, *new)
    with pytest.raises(ValueError, match="its own pages"):  # It claims a page.
        attention_cached(
            *store._replace(table=store.table - 99)[:5], None, *qkv(2, 2, 4, 8).values(), []
        )


@over_the_kinds
@pytest.mark.parametrize("slots", [1, [1], (1,), range(1, 2), T(1)], ids=repr)
def test_slots_are_taken_as_the_methods_take_them(slots, paging):
    cache, new = filled(paging), qkv(1, 2, 1, 8)
    twin = copy.deepcopy(cache)
    assert attnfuse_ops.explain(**new, cache=cache, slots=slots).backend == "cpu"
    actual = attnfuse_ops.attention(**new, cache=cache, slots=slots)
    assert torch.equal(actual, attnfuse_ops.attention(**new, cache=twin, slots=T([1])))
    assert_same(cache, twin)


USES = {
    "reset": lambda cache: cache.reset(),
    "free": lambda cache: cache.free(0),
    "rollback": lambda cache: cache.rollback(0),
    "reorder": lambda cache: cache.reorder([1, 0, 2]),
    "read": lambda cache: cache.read(0),
    "free_pages": lambda cache: cache.free_pages(),
    "step": lambda cache: attnfuse_ops.attention(**qkv(2, 2, 1, 8), cache=cache),
    "explain": lambda cache: attnfuse_ops.explain(**qkv(2, 2, 1, 8), cache=cache),
    "score_mod": lambda cache: attnfuse_ops.attention(
        **qkv(2, 2, 1, 8), cache=cache, score_mod=lambda score, *_: score
    ),
}


@over_the_kinds
@pytest.mark.parametrize("use", USES)
def test_a_buffer_whose_storage_was_freed_raises(use, paging):
    for name, _ in filled(paging).named_buffers():
        for kept in (0, 8):
            cache = filled(paging)
            getattr(cache, name).untyped_storage().resize_(kept)
            with pytest.raises(ValueError, match=f"the cache's {name} must have memory"):
                USES[use](cache)


@pytest.mark.parametrize("method", ["free", "rollback", "reorder"])
def test_an_argument_whose_storage_was_freed_raises(method):
    argument = torch.zeros(3, dtype=torch.int64)
    argument.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="must have memory"):
        getattr(filled({}), method)(argument)


def test_forward_mode_raises():
    new = qkv(2, 2, 1, 8)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        new["q"] = forward_ad.make_dual(new["q"], new["k"])
        attnfuse_ops.attention(**new, cache=filled({}))


@over_the_kinds
def test_a_cache_made_in_inference_mode_works_outside_it(paging):
    with torch.inference_mode():
        cache = filled(paging)
    attnfuse_ops.attention(**qkv(2, 2, 1, 8), cache=cache)
    assert cache.lengths.tolist() == [6, 6, 0]


@over_the_kinds
@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
def test_steps_with_no_query_no_key_or_no_sequence(backend, paging):
    cache = KVCache(2, 10, 2, 8, dtype=torch.float32, **paging)
    q, k, v = torch.randn(3, 2, 2, 7, 8)

    def attend(q, k, v):
        return attnfuse_ops.attention(q, k, v, cache=cache, backend=backend)

    assert not attend(q, k[:, :, :0], v[:, :, :0]).any()
    assert attend(q[:0], k[:0], v[:0]).shape == (0, 2, 7, 8)
    assert attend(q[:, :, :0], k, v).shape == (2, 2, 0, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(attend(q, k[:, :, :0], v[:, :, :0]), expected)


@over_the_kinds
def test_packed_tokens_with_gaps_and_a_mask(paging):
    cache, q, k, v = filled(paging), *torch.randn(3, 9, 2, 8)
    expected, mask = torch.zeros_like(q), torch.arange(10) != 2
    for slot, new in ((1, slice(0, 2)), (2, slice(4, 7))):
        keys, values = (
            torch.cat([old, x[new].transpose(0, 1)], dim=1)
            for old, x in zip(cache.read(slot), (k, v), strict=True)
        )
        expected[new] = torch.nn.functional.scaled_dot_product_attention(
            q[new].transpose(0, 1), keys, values, mask[None, : keys.shape[1]]
        ).transpose(0, 1)
    where = {"cu_seqlens_q": T([0, 4, 4, 8]), "q_lens": T([2, 0, 3]), "slots": T([1, 0, 2]).int()}
    actual = attnfuse_ops.attention(q, k, v, layout="thd", mask=mask, cache=cache, **where)
    torch.testing.assert_close(actual, expected)
    assert cache.lengths.tolist() == [5, 7, 3]


@over_the_kinds
@pytest.mark.parametrize("slots", [None, T([1, 0])], ids=["own", "slots"])
def test_a_backend_is_shown_the_tokens_and_not_the_capacity(slots, paging):
    cache = filled(paging, max_len=4096)
    with steps_bound_by(None), mock.patch.object(step, "forward_on", wraps=step.forward_on) as spy:
        attnfuse_ops.attention(**qkv(2, 2, 1, 8), cache=cache, slots=slots)
    assert spy.call_args.args[1].kv_len == cache.lengths.max()


def test_explain_leaves_the_cache_alone():
    cache = filled({"page_size": 4})
    before = copy.deepcopy(cache)
    assert attnfuse_ops.explain(**qkv(2, 2, 4, 8), cache=cache).backend == "cpu"
    assert_same(cache, before)


def test_a_packed_step_takes_a_mask_as_tall_as_its_stated_bound():
    cache, x = KVCache(2, 10, 2, 8, dtype=torch.float32), torch.randn(3, 2, 8)
    packing = {"layout": "thd", "cu_seqlens_q": T([0, 2, 3]), "max_seqlen_q": 5}
    mask = torch.ones(5, 10, dtype=torch.bool).tril()
    expected = attnfuse_ops.attention(x, x, x, **packing, cu_seqlens_kv=T([0, 2, 3]), causal=True)
    actual = attnfuse_ops.attention(x, x, x, **packing, mask=mask, cache=cache)
    torch.testing.assert_close(actual, expected)
