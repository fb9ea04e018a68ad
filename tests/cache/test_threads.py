"""Threads that share a cache."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_cpu
import attnfuse_ops
from attnfuse_ops.cache import attention_cached, step
from tests.cache.harness import over_the_kinds, steps_bound_by

PATIENCE = 60  # seconds, after which a test fails rather than hang


@pytest.fixture(autouse=True, params=["kernel", "operators"])
def stepper(request):
    with steps_bound_by(attnfuse_cpu.bind_step if request.param == "kernel" else None):
        yield


def new_cache(paging):
    return attnfuse_ops.KVCache(4, 64, 2, 8, dtype=torch.float32, **paging)


def attend(qkv, cache, slots):
    return attnfuse_ops.attention(*qkv, cache=cache, slots=slots, window=(cache.window, None))


def through_the_op(qkv, cache, slots):
    return attention_cached(*cache._store()[:5], slots, *qkv, [])[0]


def decode(cache, slot, run):
    """A sequence is decoded, cut short and freed, and another takes its slot."""
    slots, one_hot = torch.tensor([slot]), torch.arange(4) == slot
    for _ in range(2):
        qkv = torch.randn(3, 1, 2, 20, 8)
        for n in range(1, 21):
            new = [x[:, :, n - 1 : n].clone() for x in qkv]
            if n % 5 == 0:
                run([-x for x in new], cache, slots)
                cache.rollback(one_hot.long())
            expected = scaled_dot_product_attention(new[0], *qkv[1:, :, :, :n])
            torch.testing.assert_close(run(new, cache, slots), expected)
        assert torch.equal(torch.stack(cache.read(slot)), qkv[1:, 0])
        cache.free(slot)


@over_the_kinds
@pytest.mark.parametrize("run", [attend, through_the_op])
def test_each_thread_gets_its_own_keys(run, paging):
    cache = new_cache(paging)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda slot: decode(cache, slot, run), range(4)))
    assert not cache.lengths.any()


@contextmanager
def paused_in_its_kernel(cache, qkv, slots, error=None):
    """Another thread's step, which goes on when the block ends. Yields a pool for further calls."""
    began, may_end, bind_step = threading.Event(), threading.Event(), attnfuse_cpu.bind_step

    def pausing(kernel):
        def run(*call):
            if not began.is_set():
                began.set()
                assert may_end.wait(PATIENCE)
                if error:
                    raise error
            return kernel(*call)

        return run

    def bind_pausing(*kind):
        def take(*call):
            taken = bind_step(*kind)(*call)
            if not hasattr(taken, "attend"):
                return taken
            stages = {"attend": pausing(taken.attend), "commit": taken.commit}
            return SimpleNamespace(fresh_pages=taken.fresh_pages, **stages)

        return take

    with (
        steps_bound_by(bind_step and bind_pausing),
        mock.patch.object(step, "forward_on", pausing(step.forward_on)),
        ThreadPoolExecutor(2) as pool,
    ):
        paused = pool.submit(attend, qkv, cache, slots)
        assert began.wait(PATIENCE)
        try:
            yield pool
        finally:
            may_end.set()
        assert paused.exception() is error


@pytest.mark.parametrize(
    ("paging", "count"), [({}, 6), ({"page_size": 4}, 6), ({"window": 30}, 6), ({"window": 30}, 20)]
)
def test_calls_on_other_slots_go_on_beside_a_kernel(paging, count):
    cache, (first, second) = new_cache(paging), torch.randn(2, 3, 1, 2, count, 8)

    def others():
        attend(second, cache, [1])
        attend(second, cache, [2])
        cache.rollback([0, 1, 0, 0])
        cache.free(1)
        return cache.read(2)

    with paused_in_its_kernel(cache, first, [0]) as pool:
        assert torch.equal(torch.stack(pool.submit(others).result(PATIENCE)), second[1:, 0])
    assert torch.equal(torch.stack(cache.read(0)), first[1:, 0])


@over_the_kinds
@pytest.mark.parametrize(
    ("call", "lengths"),
    [
        (lambda cache: attend(torch.randn(3, 1, 2, 1, 8), cache, [0]), [7, 0, 0, 0]),
        (lambda cache: attend(torch.randn(3, 2, 2, 1, 8), cache, None), [7, 1, 0, 0]),
        (lambda cache: cache.reorder([0, 0, 2, 3]), [6, 6, 0, 0]),
        (lambda cache: cache.rollback([2, 0, 0, 0]), [4, 0, 0, 0]),
        (lambda cache: cache.fork(0, 1, 5), [6, 5, 0, 0]),
        (lambda cache: cache.accept([1], 3, 0), [4, 0, 0, 0]),
        (lambda cache: cache.load(cache.save(0), 2), [6, 0, 6, 0]),
        (lambda cache: cache.free(0), [0, 0, 0, 0]),
        (lambda cache: cache.reset(), [0, 0, 0, 0]),
    ],
)
def test_a_call_on_the_same_slot_waits(call, lengths, paging):
    cache = new_cache(paging)
    with paused_in_its_kernel(cache, torch.randn(3, 1, 2, 6, 8), [0]) as pool:
        waiting = pool.submit(call, cache)
        assert not wait([waiting], timeout=0.02).done
    waiting.result()
    assert cache.lengths.tolist() == lengths


def test_a_new_holder_of_a_page_does_not_write_over_a_running_step():
    cache, (prompt, mine, theirs) = new_cache({"page_size": 4}), torch.randn(3, 3, 1, 2, 1, 8)
    attend(prompt, cache, [0])
    cache.reorder([0, 0, 2, 3])

    def branch():
        cache.reorder([0, 1, 0, 3])
        attend(theirs, cache, [2])

    with paused_in_its_kernel(cache, mine, [1]) as pool:
        wait([pool.submit(branch)], timeout=0.1)
    for slot, last in ((1, mine), (2, theirs)):
        assert torch.equal(torch.stack(cache.read(slot)), torch.cat([prompt, last], 3)[1:, 0])


def test_a_step_that_fails_gives_its_pages_back():
    cache, qkv = new_cache({"page_size": 4, "num_pages": 2}), torch.randn(3, 1, 2, 6, 8)
    with (
        paused_in_its_kernel(cache, qkv, [0], MemoryError()),
        pytest.raises(ValueError, match="out of pages"),
    ):
        attend(qkv, cache, [1])
    attend(qkv, cache, [1])
    assert cache.lengths.tolist() == [0, 6, 0, 0]


def test_a_copy_waits_for_no_step_of_its_original():
    cache, qkv = new_cache({"page_size": 4}), torch.randn(3, 1, 2, 6, 8)
    with paused_in_its_kernel(cache, qkv, [0]) as pool:
        for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
            pool.submit(attend, qkv, twin, [0]).result(PATIENCE)
            assert twin.lengths.tolist() == [6, 0, 0, 0]


@over_the_kinds
def test_a_step_runs_while_another_thread_compiles(paging):
    """torch's `is_compiling` is then true in every thread."""
    cache, x = new_cache(paging), torch.randn(6, 2, 8)
    packing = {"layout": "thd", "cu_seqlens_q": torch.tensor([0, 5, 6])}
    expected = attnfuse_ops.attention(x, x, x, **packing, cu_seqlens_kv=packing["cu_seqlens_q"])

    def backend(graph_module, example_inputs):
        with ThreadPoolExecutor(1) as pool:
            actual = pool.submit(
                attnfuse_ops.attention, x, x, x, **packing, cache=cache, slots=[3, 1]
            )
        torch.testing.assert_close(actual.result(), expected)
        return graph_module

    torch.compile(lambda x: x + 1, backend=backend)(x)
    assert cache.lengths.tolist() == [0, 1, 0, 5]
