"""Runs a check apart from the caller's settings, so that they can't fail a sound kernel."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")

_ONE_AT_A_TIME = threading.Lock()


def run_isolated(work: Callable[[], T]) -> T:
    """A new thread has none of the caller's modes, autocast, transforms, hooks or profiler.

    An executor would refuse the work once the main thread has ended, as it may have in a server.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            with torch.device("cpu"):  # `set_default_tensor_type` reaches every thread.
                result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with waits_allowed():
        threading.Thread(target=run, name="attnfuse check").start()
        return result.result()


@contextlib.contextmanager
def waits_allowed() -> Iterator[None]:
    """A check has to wait for the GPU, which `set_sync_debug_mode` forbids in every thread."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.enter_context(_ONE_AT_A_TIME)
            if mode := torch.cuda.get_sync_debug_mode():
                torch.cuda.set_sync_debug_mode(0)
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield
