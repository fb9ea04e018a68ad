"""Wherever a call that changes a cache is stopped, it leaves the old state or the new."""

import copy
import itertools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnfuse_ops
import attnfuse_te
from tests.cache.harness import inside_the_op, over_the_kinds, steps_bound_by

NEW = torch.randn(3, 2, 2, 4, 8, generator=torch.Generator().manual_seed(0))
CHANGES = {
    "reorder": lambda cache: cache.reorder([2, 0, 1]),
    "rollback": lambda cache: cache.rollback([3, 1, 2]),
    "free": lambda cache: cache.free([0, 2]),
    "fork": lambda cache: cache.fork(0, [1, 2], 4),
    "accept": lambda cache: cache.accept([2, 0], 3, [0, 1]),
    "load": lambda cache: cache.load(cache.save([2, 0]), [0, 1]),
    "reset": lambda cache: cache.reset(),
    # Sequence 0 moves to a copy of a page that it shares, and both take a new one.
    "step": lambda cache: attnfuse_ops.attention(*NEW, cache=cache, slots=[0, 2]),
}


@contextmanager
def ctrl_c(is_due):
    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("attnfuse_ops.cache", "attnfuse_te")):
            return None
        if event == "line" and is_due():
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def out_of_memory(is_due):
    class Failing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if is_due():
                raise MemoryError
            return function(*args, **kwargs or {})

    with inside_the_op(), Failing():
        yield


def stopped_at_each_point(interrupt, call):
    """Yields after each attempt that was stopped. The last attempt runs to its end."""
    for point in itertools.count():
        passed = itertools.count()
        try:
            with interrupt(lambda point=point, passed=passed: next(passed) == point):
                call()
        except (KeyboardInterrupt, MemoryError):
            yield
        else:
            assert point
            return


over_the_interrupts = pytest.mark.parametrize("interrupt", [ctrl_c, out_of_memory])


def state(cache):
    held = [torch.stack(cache.read(slot)).numpy().tobytes() for slot in range(3)]
    return held, cache.lengths.tolist(), cache.page_size and int(cache.free_pages())


@pytest.mark.sweep(always=lambda name, **_: name not in ("accept", "load"))
@over_the_kinds
@over_the_interrupts
@pytest.mark.parametrize("name", CHANGES)
def test_old_or_new(name, interrupt, paging):
    start = attnfuse_ops.KVCache(3, 12, 2, 8, dtype=torch.float32, **paging)
    attnfuse_ops.attention(*torch.randn(3, 3, 2, 6, 8), cache=start)
    start.reorder([0, 0, 2])
    start.rollback([1, 0, 3])
    check_old_or_new(start, CHANGES[name], interrupt)


@pytest.mark.sweep(each=["name"])
@over_the_interrupts
@pytest.mark.parametrize("name", ["short_step", "long_step", "free"])
def test_a_window_is_old_or_new(name, interrupt):
    kind = {"storage": torch.int8, "window": 3, "page_size": 4, "num_pages": 7}
    start = attnfuse_ops.KVCache(3, 99, 2, 8, dtype=torch.float32, **kind)
    for count in (20, 4):
        attnfuse_ops.attention(*torch.randn(3, 2, 2, count, 8), window=(3, 0), cache=start)
    start.fork(0, 2, 23)
    new = torch.randn(3, 2, 2, 2 if name == "short_step" else 21, 8)

    def step(cache):
        attnfuse_ops.attention(*new, window=(3, 0), cache=cache, slots=[1, 2])

    check_old_or_new(start, CHANGES.get(name, step), interrupt)


def check_old_or_new(start, change, interrupt):
    with steps_bound_by(None):
        check_each_point(start, change, interrupt)
    if interrupt is ctrl_c:  # The CPU's kernel calls no operator that a mode could stop.
        check_each_point(start, change, interrupt)


def check_each_point(start, change, interrupt):
    cache = copy.deepcopy(start)
    change(cache)
    old, new = state(start), state(cache)
    assert old != new

    def restore():
        for buffer, saved in zip(cache.buffers(), start.buffers(), strict=True):
            buffer.copy_(saved)

    restore()
    for _ in stopped_at_each_point(interrupt, lambda: change(cache)):
        assert state(cache) in (old, new)
        restore()
    assert state(cache) == new


@over_the_interrupts
@pytest.mark.parametrize("change", [lambda x: x.pre_step({"b": 1, "c": 2}), lambda x: x.reset()])
def test_inference_params_are_old_or_new(change, interrupt):
    params = attnfuse_te.InferenceParams(2, 8, 1, 8, torch.float32, device="cpu")

    def restore():
        params.reset()
        params.pre_step({"a": 3, "b": 4})
        return repr(vars(params))

    old = restore()
    change(params)
    new = repr(vars(params))
    restore()
    for _ in stopped_at_each_point(interrupt, lambda: change(params)):
        assert repr(vars(params)) in (old, new)
        restore()
