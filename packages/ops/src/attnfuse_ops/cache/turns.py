"""Makes the calls of threads that share a cache act as if they came one at a time.

All of a call runs under its cache's locks, except for the attention of a step that names its slots
on the CPU. While that runs, calls on the same slots wait, and other steps keep off its new pages.

The locks are only ever held by `with`, in which Python lets no Ctrl-C come between taking a lock
and undertaking to release it. A context manager written in Python has no such guarantee.
"""

import os
import weakref
from collections.abc import Callable
from threading import RLock
from typing import TypeVar

import torch
from torch import Tensor

from attnfuse_core import Tensors
from attnfuse_core.store import Store
from attnfuse_core.values import check_contents
from attnfuse_ops.cache.step import PlacedStep, StepPlan, run_in_stages

_T = TypeVar("_T")
_new_lock = type(RLock())  # `RLock` itself is a Python function.


class _Turns:
    def __init__(self) -> None:
        # A call holds the first while it waits for running steps, which need the second to end.
        self.entry, self.state = RLock(), RLock()
        # Each running step's slots and fresh pages. It holds its key until it ends.
        self.running: dict[RLock, tuple[list[int], list[int]]] = {}

    def wait_for(self, slots: Tensor | None) -> None:
        """Until no step runs on these slots. None stands for all."""
        wanted = None if slots is None else set(slots.flatten().tolist())
        for ending, (own, _) in self.running.copy().items():
            if wanted is None or not wanted.isdisjoint(own):
                with ending:
                    pass


# By the id of the storage of a cache's lengths: the op is handed only tensors, and a lock can't be
# pickled. Unlike a `WeakKeyDictionary`, this is read without running any Python.
_TURNS: dict[int, _Turns] = {}
os.register_at_fork(after_in_child=_TURNS.clear)  # The threads that held the locks are gone.


def _turns_of(store: Store) -> _Turns:
    if (key := id(storage := store.lengths.untyped_storage())) not in _TURNS:
        weakref.finalize(storage, _TURNS.pop, key, None)
    return _TURNS.setdefault(key, _Turns())


def in_turn(store: Store, action: Callable[[], _T], uses: Callable[[], Tensor] | None = None) -> _T:
    """Runs an action on the slots that `uses` gives, or on all. That is asked only on the CPU."""
    if torch.compiler.is_dynamo_compiling():
        return action()
    turns = _turns_of(store)
    with turns.entry:
        if turns.running:
            turns.wait_for(None if uses is None else uses())
        with turns.state:
            return action()


def take_step(
    plan: StepPlan, store: Store, slots: Tensor | None, new: Tensors
) -> tuple[Tensor, Tensor]:
    """Appends the new tokens, and attends. If a kernel declines, the stages say what is wrong."""
    if plan.checks_values:
        check_contents(plan.alone, new)
    turns, kernel = _TURNS.get(id(store.lengths.untyped_storage())) or _turns_of(store), plan.kernel
    running = turns.running
    # A GPU's kernel is only launched here, so there is nothing for another thread to overlap.
    if slots is None or plan.keeper is not None or not slots.is_cpu:
        with turns.entry:
            if running:
                turns.wait_for(None)
            outputs = kernel and kernel(store, slots, new, None)
            return outputs or run_in_stages(plan, store, slots, new)
    with (ending := _new_lock()):
        try:
            with turns.entry:
                if running:
                    turns.wait_for(slots)
                with turns.state:
                    others = running.copy().values()
                    promised = [x for _, pages in others for x in pages] if others else []
                    step = kernel and kernel(store, slots, new, promised)
                    step = step or PlacedStep.of(plan, store, slots, new, promised).written()
                    running[ending] = slots.tolist(), step.fresh_pages
            outputs = step.attend()
            with turns.state:
                step.commit()
                del running[ending]
        except BaseException:
            running.pop(ending, None)
            raise
    return outputs
