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

from attnfuse_core import Options, Tensors
from attnfuse_ops.cache.step import Step
from attnfuse_ops.cache.store import Store

_T = TypeVar("_T")


class _Turns:
    def __init__(self) -> None:
        # A call holds the first while it waits for running steps, which need the second to end.
        self.entry, self.state = RLock(), RLock()
        self.running: dict[RLock, tuple[Tensor, Step]] = {}  # Each holds its key until it ends.

    def wait_for(self, slots: Tensor | None) -> None:
        """Until no step runs on these slots. None stands for all."""
        wanted = None if slots is None else set(slots.flatten().tolist())
        for ending, (own, _) in self.running.copy().items():
            if wanted is None or not wanted.isdisjoint(own.tolist()):
                with ending:
                    pass


# By the storage of a cache's lengths: the op is handed only tensors, and a lock can't be pickled.
_TURNS: weakref.WeakKeyDictionary[torch.UntypedStorage, _Turns] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_TURNS.clear)  # The threads that held the locks are gone.


def _turns_of(store: Store) -> _Turns:
    key = store.lengths.untyped_storage()
    return _TURNS.get(key) or _TURNS.setdefault(key, _Turns())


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
    store: Store, slots: Tensor | None, new: Tensors, options: Options
) -> tuple[Tensor, Tensor]:
    """Appends the new tokens, and attends."""
    if torch.compiler.is_dynamo_compiling():
        return Step.plan(store, slots, new, options).run()
    turns = _turns_of(store)
    # A GPU's kernel is only launched here, so there is nothing for another thread to overlap.
    if slots is None or not slots.is_cpu:
        with turns.entry:
            if turns.running:
                turns.wait_for(None)
            return Step.plan(store, slots, new, options).run()
    running, ending = turns.running, RLock()
    with ending:
        try:
            with turns.entry:
                if running:
                    turns.wait_for(slots)
                with turns.state:
                    promised = [x.promised() for _, x in running.copy().values()] if running else ()
                    step = Step.plan(store, slots, new, options, promised)
                    running[ending] = slots, step
                    attention = step.write()
            outputs = step.attend(attention)
            with turns.state:
                step.commit()
                del running[ending]
        except BaseException:
            running.pop(ending, None)
            raise
    return outputs
