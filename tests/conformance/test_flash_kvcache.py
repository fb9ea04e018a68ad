"""The cases of flash_cases.py on the CPU."""

import itertools

import pytest
import torch

import attnfuse_core
import attnfuse_cpu
import attnfuse_export
from attnfuse_flash import flash_attn_with_kvcache
from tests.conformance import flash_cases
from tests.conformance.flash_cases import STORES, Batch

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]
WAYS_TO_PAD = [
    *[(store, "cache_seqlens") for store in STORES],
    ("block_table", "block_table"),
    ("block_table", "block_table,cache_seqlens"),
    ("cache_batch_idx", "cache_batch_idx,cache_seqlens"),
]


@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
def test_left_padding_is_never_read(backend, store, queries, monkeypatch):
    flash_cases.force(monkeypatch, backend)
    flash_cases.check_left_padding(store, queries)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
def test_left_padding_is_held_to_the_keys(backend, monkeypatch):
    flash_cases.force(monkeypatch, backend)
    batch = Batch([(0, 9), (0, 9)], 1)
    out = flash_attn_with_kvcache(
        **batch.call("own_rows") | {"cache_leftpad": torch.tensor([-4, 2**40])}
    )
    batch.check(out, 0)
    assert not out[1].any()


def test_left_padding_has_forward_mode():
    batch = Batch([(4, 30)], 2)

    def tangent(pads):
        call = batch.call("own_rows", pads=pads)
        attend = lambda q: flash_attn_with_kvcache(**call | {"q": q})  # noqa: E731
        with torch.autograd.forward_ad.dual_level():
            out = attend(torch.autograd.forward_ad.make_dual(batch.q, batch.q.flip(-1)))
            return torch.autograd.forward_ad.unpack_dual(out).tangent

    assert tangent(pads=True).any()
    torch.testing.assert_close(tangent(pads=True), tangent(pads=False))


def test_a_kernel_that_skips_left_padding_leaves_a_bias_to_the_reference():
    (q, k, v), bias = torch.randn(3, 1, 2, 9, 8), torch.randn(9, 9)
    padded = {"kv_starts": torch.tensor([4]), "kv_lens": torch.tensor([9])}
    with pytest.warns(attnfuse_core.FallbackWarning, match="left-padded keys with a bias"):
        out, _ = torch.ops.attnfuse.attention_forward(q, k, v, [bias], **padded)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(out, sdpa(q, k[:, :, 4:], v[:, :, 4:], bias[:, 4:]))


@pytest.mark.parametrize("padding", [[0], [1, 3], [0, 1, 2, 3]], ids=["first", "some", "all"])
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(("store", "by"), WAYS_TO_PAD)
def test_rows_of_padding_write_nothing_and_give_zeros(store, by, queries, padding):
    flash_cases.check_rows_of_padding(store, queries, padding, by)


def test_rows_of_padding_compile_once():
    run = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    flash_cases.check_rows_of_padding("block_table", 1, [], run=run)
    with torch.compiler.set_stance("fail_on_recompile"):
        flash_cases.check_rows_of_padding("block_table", 1, [0, 2], run=run)


@pytest.mark.parametrize("appends", [True, False])
def test_rows_of_padding_with_rotary_or_without_new_tokens(appends):
    batch, angles = Batch([(0, 5), (0, 20)], 2), torch.rand(32, 8)
    more = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    more = more if appends else {"k": None, "v": None}
    call = batch.call("block_table") | more | {"cache_seqlens": torch.tensor([-1, 20])}
    out = flash_attn_with_kvcache(**call)
    assert not out[0].any()
    torch.testing.assert_close(
        out[1:], flash_attn_with_kvcache(**batch.call("own_rows", [1]) | more)
    )


@pytest.fixture
def next_thread_count():
    before, counts = torch.get_num_threads(), itertools.cycle([3, 1, 8, 2])
    yield lambda: torch.set_num_threads(next(counts))
    torch.set_num_threads(before)


@pytest.mark.parametrize("window", [(-1, -1), (901, 0)], ids=["whole", "window"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 3, 9, 70])
@pytest.mark.parametrize("store", ["own_rows", "block_table"])
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.sweep(at_least=32)
def test_one_split_gives_the_same_bits_in_any_batch(
    build, store, queries, dtype, window, next_thread_count, monkeypatch
):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    options = {"window_size": window, "softcap": 5.0} if window[0] > 0 else {}
    next_thread_count()
    flash_cases.check_same_bits(store, queries, 3500, next_thread_count, options, dtype=dtype)


def test_one_split_is_refused_where_no_kernel_can_promise_it():
    call = Batch([(0, 9)], 1, torch.float64).call("own_rows")
    with pytest.raises(attnfuse_core.UnsupportedError, match="the same bits in any batch"):
        flash_attn_with_kvcache(**call, num_splits=1)


def test_standard_operators_keep_the_padding_but_refuse_one_split():
    class Step(torch.nn.Module):
        def forward(self, call):
            return flash_attn_with_kvcache(**call)

    batch = Batch([(0, 3), (4, 20)], 1)
    call = batch.call("block_table") | {"cache_seqlens": torch.tensor([-1, 20])}
    out = attnfuse_export.decompose(torch.export.export(Step(), (call,))).module()(call)
    assert not out[0].any()
    batch.check(out, 1)
    with pytest.raises(attnfuse_core.UnsupportedError, match="the same bits in any batch"):
        attnfuse_export.decompose(torch.export.export(Step(), (call | {"num_splits": 1},)))


@pytest.mark.parametrize("num_splits", [-1, 2, 128])
def test_other_numbers_of_splits_are_hints(num_splits):
    batch = Batch([(0, 900)], 1)
    batch.check(flash_attn_with_kvcache(**batch.call("own_rows"), num_splits=num_splits), 0)
