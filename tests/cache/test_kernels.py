"""The kernels that check a call and append to a cache, against torch's operators doing the same."""

import copy
import functools
import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnfuse_core
import attnfuse_ops
import attnfuse_triton
from attnfuse_core import Options, Problem, Tensors, empty_outputs, values
from attnfuse_ops.cache import edits, headroom, step
from attnfuse_ops.runtime import bookkeepers
from attnfuse_ops.runtime.first_use import verdicts
from tests.cache.harness import (
    KINDS,
    check_a_constant_part,
    inside_the_op,
    over_the_kinds,
    poison,
    steps_bound_by,
)
from tests.cache.kernels import bookkeeping_kernels
from tests.cache.state_machine import Machine
from tests.conformance import interpreter

pytestmark = interpreter.MARKS
T = torch.tensor


def state(cache):
    """What counts: the lengths, and the pages that they reach."""
    lengths = cache.lengths.tolist()
    if cache.table is None:
        return lengths
    held = [-(-n // cache.keys.shape[2]) for n in cache._store().held.tolist()]
    return lengths, [cache.table[row, :n].tolist() for row, n in enumerate(held)]


def assert_same(cache, expected, slots=None):
    assert state(cache) == state(expected)
    for slot in slots or range(cache.batch):
        torch.testing.assert_close(cache.read(slot), expected.read(slot), rtol=0, atol=0)


def filled(paging, lengths=(5, 5, 0), dtype=torch.float32):
    cache = attnfuse_ops.KVCache(len(lengths), 12, 2, 8, dtype=dtype, **paging)
    k = torch.randn(len(lengths), 2, max(lengths), 8).to(dtype)
    attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, kv_lens=T(lengths))
    return cache


PAGINGS = KINDS | {"dry_pool": {"page_size": 4, "num_pages": 9}, "odd_pages": {"page_size": 3}}
PAGINGS |= {
    "int8": {"storage": torch.int8},
    "float16_window": {"storage": torch.float16, "window": 7},
    "e4m3_window": {"storage": torch.float8_e4m3fn, "window": 5, "max_rollback": 2, "page_size": 2},
    "dry_window": {"window": 7, "page_size": 4, "num_pages": 9},
}
SAMPLE = [PAGINGS[name] for name in ("contiguous", "dry_pool", "odd_pages", "e4m3_window")]


@pytest.mark.sweep(each=[], always=lambda paging, seed: seed == 0 and paging in SAMPLE)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("paging", PAGINGS.values(), ids=PAGINGS)
def test_random_work_takes_the_pages_that_torch_takes(paging, seed):
    def history(failures):
        machine = Machine(seed, failures, **paging)
        return machine.run(50, state), machine.refused

    with bookkeeping_kernels() as failures:
        actual = history(failures)
    with steps_bound_by(None):
        assert actual == history(None)


@pytest.mark.parametrize("kind", ["contiguous", "dry_pool", "dry_window"])
def test_a_step_that_does_not_fit_raises_before_any_kernel_asserts(kind, monkeypatch):
    def pruning(store, rows, *rest, pruning=edits.pruning):
        return pruning(store, rows.as_subclass(AsIfOnAGpu), *rest)

    with bookkeeping_kernels(may_wait=True) as failures:
        monkeypatch.setattr(edits, "pruning", pruning)
        machine = Machine(1, **PAGINGS[kind])
        machine.run(70)
    assert not failures and {"full", "out of pages"} & machine.refused.keys()


class AsIfOnAGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


def test_the_host_reads_the_cache_only_when_its_bound_runs_out():
    cache = attnfuse_ops.KVCache(1, 99, 1, 8, dtype=torch.float32, page_size=4, num_pages=8)
    step = functools.partial(attnfuse_ops.attention, *torch.randn(3, 1, 1, 1, 8), cache=cache)
    reading = mock.patch.object(headroom, "_on_host", wraps=headroom._on_host)
    with bookkeeping_kernels(may_wait=True) as failures, no_attention(), reading as reads:
        for _ in range(14):
            step()
        assert reads.call_count == 2
        with mock.patch.object(headroom, "has_values", lambda x: False):  # A graph is captured.
            step()
        cache.table[0, :8], cache.lengths[0] = torch.arange(8), 32  # Its replays fill the pool.
        with pytest.raises(attnfuse_core.OutOfPagesError, match="needs 1, and has 0"):
            step()
    assert not failures and cache.lengths == 32


@pytest.mark.sweep(each=[], always=lambda rows, tokens: rows == 12)
@pytest.mark.parametrize(("rows", "tokens"), [(12, 21), (270, 2201)])
def test_more_sequences_and_pages_than_one_block_holds(rows, tokens, monkeypatch):
    import triton.language as tl

    if rows == 12:  # Small blocks reach the same loops sooner.
        for name in (
            "placement._BLOCK",
            "placement._ROWS",
            "placement._COLUMNS",
            "append._COLUMNS",
        ):
            monkeypatch.setattr(f"attnfuse_triton.kernels.{name}", tl.constexpr(2))
    cache = attnfuse_ops.KVCache(rows, tokens + 40, 1, 1, dtype=torch.float32, page_size=2)
    k, holders = torch.randn(2, 1, tokens, 1), [0, 3, rows - 4, rows - 1]
    attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, slots=holders[1::2])
    cache.reorder([rows - 1 if row in holders[::2] else row for row in range(rows)])
    expected, slots = copy.deepcopy(cache), torch.arange(rows).flip(0)
    added = torch.zeros(rows, dtype=torch.int64)
    added[holders] = T([1, 2, 3, 39])
    k, offsets = torch.randn(45, 1, 1), torch.cat([T([0]), added.cumsum(0)])
    call = {"layout": "thd", "cu_seqlens_q": offsets * 0, "cu_seqlens_kv": offsets, "slots": slots}
    attnfuse_ops.attention(k[:0], k, k, cache=expected, **call)
    with bookkeeping_kernels() as failures:
        attnfuse_ops.attention(k[:0], k, k, cache=cache, **call)
    assert not failures
    assert_same(cache, expected, holders)


@pytest.mark.parametrize(
    ("storage", "dtype", "kind"),
    [
        (torch.int8, torch.float32, {"dim": 136, "variant": {"softcap": 30.0}}),
        (torch.float8_e4m3fn, torch.float16, {"window": 9, "page_size": 4}),
    ],
    ids=["int8", "e4m3"],
)
def test_keys_with_a_large_constant_part(storage, dtype, kind):
    with bookkeeping_kernels() as failures:
        check_a_constant_part("triton", storage, [35, 1], dtype, **kind)
    assert not failures


def test_a_first_page_that_starts_with_a_gap():
    source, cache = (
        attnfuse_ops.KVCache(1, 99, 1, 8, dtype=torch.float32, window=7, page_size=n)
        for n in (1, 8)
    )
    attnfuse_ops.attention(*torch.randn(3, 1, 1, 42, 8), window=(7, 0), cache=source)
    cache.load(source.save())
    assert cache.dropped == 35
    with bookkeeping_kernels() as failures:
        q, k, v = torch.randn(3, 1, 1, 2, 8)
        attnfuse_ops.attention(q, k[:, :, :1], v[:, :, :1], window=(7, 0), cache=cache)
        assert "dropped" in failures.pop()
        for count, dropped in ((1, 35), (5, 35), (1, 40)):
            new = torch.randn(3, 1, 1, count, 8)
            outputs = [
                attnfuse_ops.attention(*new, window=(7, 0), cache=x) for x in (cache, source)
            ]
            torch.testing.assert_close(*outputs)
            assert (cache.lengths, cache.dropped) == (source.lengths, dropped)
    assert not failures


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn], ids=str)
def test_any_dtype_width_and_strides(dtype):
    cache = attnfuse_ops.KVCache(2, 9, 2, 136, v_head_dim=3, dtype=dtype, page_size=4)
    k, v = (torch.randn(n, 5, 2, 2).to(dtype).permute(3, 2, 1, 0) for n in (136, 3))
    call = {"descale": (1.0, 1.0, 1.0)} if dtype.itemsize == 1 else {}
    with bookkeeping_kernels() as failures:
        attnfuse_ops.attention(k[:, :, :0], k, v, cache=cache, slots=T([1, 7, 0, 7])[::2], **call)
    assert not failures
    for held, given in zip(cache.read(1), (k, v), strict=True):
        assert torch.equal(held.double(), given[0].double())


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tokens_are_rounded_as_torch_rounds_them(dtype, storage):
    largest = 127 if storage == torch.int8 else 448
    codes = (
        torch.arange(-128, 128).to(torch.int8).view(storage).float().nan_to_num().clamp(-largest)
    )
    codes = codes.sort().values
    ties = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])  # Its scale is 1.
    k = torch.randn(1, 1, 8, 511) * torch.logspace(-30, 30, 8)[:, None]
    k[0, 0, 0], k[0, 0, 1], k[0, 0, 2, 300], k[0, 0, 3, 5] = ties, 0, torch.nan, -torch.inf
    k = k.to(dtype)
    cache, expected = (
        attnfuse_ops.KVCache(1, 8, 1, 511, dtype=dtype, storage=storage) for _ in "ab"
    )
    attnfuse_ops.attention(k[:, :, :0], k, -k, cache=expected)
    with bookkeeping_kernels():
        attnfuse_ops.attention(k[:, :, :0], k, -k, cache=cache)
    torch.testing.assert_close(cache.read(0), expected.read(0), rtol=0, atol=0, equal_nan=True)
    assert cache.read(0)[0][0].isnan().all(1).tolist() == [n in (2, 3) for n in range(8)]


def test_a_window_moves_its_table_a_block_at_a_time(monkeypatch):
    import triton.language as tl

    monkeypatch.setattr("attnfuse_triton.kernels.append._COLUMNS", tl.constexpr(2))
    cache = attnfuse_ops.KVCache(1, 99, 1, 1, dtype=torch.float32, page_size=1, window=6)
    k = torch.randn(1, 1, 30, 1)
    with bookkeeping_kernels():
        for part in k.split([9, 1, 20], 2):
            attnfuse_ops.attention(part[:, :, :0], part, part, cache=cache)
            assert torch.equal(cache.read(0)[0], k[0, :, cache.dropped : cache.lengths])
    assert cache.dropped == 24


@pytest.mark.parametrize("call", [{"align": "top_left"}, {"kv_lens": T([0]), "q_lens": T([2])}])
def test_queries_that_need_dropped_tokens_assert_and_add_nothing(call):
    cache = attnfuse_ops.KVCache(1, 99, 1, 8, dtype=torch.float32, page_size=1, window=3)
    attnfuse_ops.attention(*torch.randn(3, 1, 1, 20, 8), window=(3, 0), cache=cache)
    with bookkeeping_kernels() as failures:
        attnfuse_ops.attention(*torch.randn(3, 1, 1, 2, 8), window=(3, 0), cache=cache, **call)
    assert "dropped" in failures[0] and cache.lengths == 20


PACKED = {"layout": "thd", "max_seqlen_q": 2}
BAD_STEPS = {
    "full": ((2, 2, 8, 8), {}, "the cache is full"),
    "same_slot": ((2, 2, 1, 8), {"slots": T([1, 1])}, "slots must"),
    "high_slot": ((2, 2, 1, 8), {"slots": T([0, 2**40])}, "slots must"),
    "low_slot": ((2, 2, 1, 8), {"slots": T([-1, 1])}, "slots must"),
    "short_mask": ((2, 2, 1, 8), {"mask": torch.ones(3, dtype=torch.bool)}, "a mask or bias"),
    "lens": ((2, 2, 1, 8), {"kv_lens": T([2**40, -1])}, "q_lens must"),
    "offsets": ((4, 2, 8), PACKED | {"cu_seqlens_q": T([0, 2**40, 3])}, "cu_seqlens_q must"),
}


@over_the_kinds
@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_bad_step_asserts_and_adds_nothing(name, paging):
    cache, (shape, call, rule) = filled(paging), BAD_STEPS[name]
    before = copy.deepcopy(cache)
    with bookkeeping_kernels() as failures, no_attention():
        attnfuse_ops.attention(*torch.randn(3, *shape), cache=cache, **call)
    assert failures[0].startswith(rule)
    torch.testing.assert_close(list(cache.buffers()), list(before.buffers()), rtol=0, atol=0)


@over_the_kinds
def test_a_step_that_is_explained_refused_or_stopped_does_not_count(paging):
    cache, new = filled(paging), torch.randn(3, 2, 2, 4, 8)
    cache.reorder([0, 0, 2])
    before = copy.deepcopy(cache)
    with bookkeeping_kernels():
        attnfuse_ops.explain(*new, cache=cache)
        with pytest.raises(attnfuse_core.UnsupportedError):
            attnfuse_ops.attention(*new, cache=cache, backend="sdpa", softcap=1.0)
        assert all(map(torch.equal, cache.buffers(), before.buffers()))
        with (
            mock.patch.object(step, "forward_on", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            attnfuse_ops.attention(*new, cache=cache)
    assert_same(cache, before)


def test_a_step_writes_its_tokens_and_copies_only_what_it_must_move():
    cache = filled({"page_size": 4}, (6, 5, 0))
    cache.reorder([0, 1, 0])
    poison(cache)
    with bookkeeping_kernels():
        attnfuse_ops.attention(*torch.randn(3, 3, 2, 1, 8), cache=cache)
    # 11 were held and 3 are new. Of the two that shared a page, one took its 2 tokens along.
    assert cache.keys[:, 0, :, 0].isfinite().sum() == 11 + 3 + 2


def no_attention():
    def nothing(choice, problem, tensors):
        return empty_outputs(tensors, problem.layout)

    return mock.patch.object(step, "forward_on", nothing)


def launches(call):
    """The names of Triton's kernels, and of torch's operators that are more than views."""
    from triton.runtime.interpreter import GridExecutor

    names, run = [], GridExecutor.__call__

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not (function.is_view or "empty" in function.name()):
                names.append(function.name())
            return function(*args, **kwargs or {})

    def counted(executor, *args, **kwargs):
        before = len(names)
        run(executor, *args, **kwargs)
        names[before:] = [executor.fn.__name__]  # The interpreter itself uses torch.

    with (
        bookkeeping_kernels() as failures,
        mock.patch.object(GridExecutor, "__call__", counted),
        inside_the_op(),
        no_attention(),
        Counting(),
    ):
        call()
    assert not failures
    return names


STEPS = {
    "decode": ((3, 2, 1, 8), {}),
    "slots": ((2, 2, 1, 8), {"slots": T([2, 0])}),
    "ragged": ((2, 3, 2, 8), {"layout": "bshd", "q_lens": T([3, 1]).int(), "slots": T([2, 0])}),
    "packed": ((3, 2, 8), PACKED | {"cu_seqlens_q": T([0, 1, 3]), "slots": T([1, 2])}),
}


@pytest.mark.parametrize("kind", [*KINDS, "int8", "e4m3_window"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_three_launches_besides_attention(name, kind):
    cache, (shape, call) = filled(PAGINGS[kind]), STEPS[name]
    call = call | {"window": (cache.window, 0)}
    new = torch.randn(3, *shape)
    names = launches(lambda: attnfuse_ops.attention(*new, cache=cache, **call))
    assert names == ["place", "write", "commit"]


def uneven_call(draw):
    """A valid packed or paged call of 20 sequences, and the names of its tensors to spoil."""
    lens = T([draw.randint(0, 3) for _ in range(20)])
    offsets = torch.cat([T([0]), (lens + 1).cumsum(0)])
    x = torch.empty(int(offsets[-1]), 1, 8)
    given = {"q_lens": lens, "cu_seqlens_q": offsets.int(), "descale": torch.ones(3)}
    if draw.random() < 0.5:
        tensors = Tensors(x, x, x, **given, cu_seqlens_kv=offsets, kv_lens=lens.int())
        return tensors, Options("thd", max_seqlen_q=4, max_seqlen_kv=4)
    pool, table = torch.empty(4, 1, 2, 8), torch.zeros(20, 140, dtype=torch.int32)
    tensors = Tensors(x, pool, pool, **given, kv_lens=lens * 90, page_table=table)
    left = draw.choice([None, 5])
    if left is not None:
        table[2 * torch.arange(1, 141) <= (lens * 89 - left)[:, None]] = -1
    return tensors, Options("thd", window_left=left, max_seqlen_q=4)


def test_a_call_is_checked_in_one_launch():
    tensors, options = uneven_call(random.Random(0))
    problem = Problem.of(tensors, options)
    assert launches(lambda: bookkeepers.check_contents(problem, tensors)) == ["check_contents"]


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_rejects_what_torch_rejects(seed):
    draw, outcomes = random.Random(seed), set()
    with bookkeeping_kernels() as failures:
        for _ in range(60):
            tensors, options = uneven_call(draw)
            name, x = draw.choice(list(tensors.named().items())[3:])
            wild = [torch.nan, torch.inf, 0, 2] if name == "descale" else [-(2**31), -1, 0, 4, 281]
            x.view(-1)[draw.choice([0, -1, draw.randrange(x.numel())])] = draw.choice(wild)
            problem, expected = Problem.of(tensors, options), []
            try:
                values.check_contents(problem, tensors)
            except ValueError as error:
                expected = [str(error)]
            failures.clear()
            bookkeepers.check_contents(problem, tensors)
            assert bool(failures) == bool(expected), (failures, expected)
            for rule in failures[:1]:  # A shorter room puts the blame on its length.
                assert name in rule or expected[0].split()[0] == rule.split()[0], (rule, expected)
            outcomes.add(bool(expected))
    assert outcomes == {False, True}


def test_a_warm_step_plans_nothing():
    layers, new = [filled({}) for _ in range(2)], torch.randn(3, 2, 2, 1, 8)
    with bookkeeping_kernels(), no_attention():
        attnfuse_ops.attention(*new, cache=layers[0])
        with (
            mock.patch("attnfuse_ops.cache.op.plan_step", side_effect=AssertionError),
            mock.patch.object(Problem, "of", side_effect=AssertionError),
            mock.patch.object(Problem, "resized", side_effect=AssertionError),
        ):
            for cache in layers * 2:
                attnfuse_ops.attention(*new, cache=cache)
    assert [x.lengths.tolist() for x in layers] == [[8, 8, 0], [7, 7, 0]]


def test_the_trial_runs_apart_from_the_callers_settings():
    from attnfuse_triton import bookkeeping

    class Failing(TorchDispatchMode):
        def __torch_dispatch__(self, *_):
            raise RuntimeError("the caller's mode")

    with bookkeeping_kernels(), mock.patch.dict(verdicts._VERDICTS, clear=True), Failing():
        assert verdicts.verdict_on_bookkeeper(bookkeeping, torch.device("cpu")).serves


def test_ruling_the_backend_out_rules_its_kernels_out():
    with bookkeeping_kernels():
        assert bookkeepers.offered_on(torch.device("cpu"), "sdpa")
        assert not bookkeepers.offered_on(torch.device("cpu"), "-triton")
    assert attnfuse_triton.bookkeeper(torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("broken", "effect", "warning"),
    [
        ("page_table", None, None),
        ("write", RuntimeError("no C compiler"), "RuntimeError: no C compiler"),
        ("write", lambda *_, **__: None, "tokens in the wrong places"),
        ("commit", lambda *_: None, "tokens in the wrong places"),
    ],
)
def test_kernels_that_fail_their_trial_leave_the_work_to_torch(broken, effect, warning, recwarn):
    from attnfuse_triton.bookkeeping import KernelAppend

    cache, new = filled({"page_size": 4}), torch.randn(3, 2, 2, 4, 8)
    expected, seed = copy.deepcopy(cache), torch.get_rng_state()
    with (
        bookkeeping_kernels() as failures,
        mock.patch.dict(verdicts._VERDICTS, clear=True),
        mock.patch.object(
            KernelAppend, broken, autospec=True, side_effect=effect or getattr(KernelAppend, broken)
        ) as method,
    ):
        for _ in range(2):
            attnfuse_ops.attention(*new[..., :2, :], cache=cache)
    assert method.call_count == (1 if warning else 3) and not failures
    warned = [str(x.message) for x in recwarn if x.category is attnfuse_core.FallbackWarning]
    assert [warning in message for message in warned] == [True] * bool(warning)
    assert torch.equal(torch.get_rng_state(), seed)
    for _ in range(2):
        attnfuse_ops.attention(*new[..., :2, :], cache=expected)
    assert_same(cache, expected)
