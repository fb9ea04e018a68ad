"""Finds a backend's kernels for checking lengths and for appending to a cache, if any has them."""

import functools
import warnings
from types import SimpleNamespace
from typing import Any

import torch

from attnfuse_core import FallbackWarning, Options, Problem, Tensors, hooks_of, values
from attnfuse_core.bookkeeping import Bookkeeper
from attnfuse_core.call import parse_backends
from attnfuse_ops._native import are_plain
from attnfuse_ops.runtime.backends import installed_backends

_verdicts: dict[tuple[Bookkeeper, torch.device], bool] = {}


def bookkeeper_for(problem: Problem, tensors: Tensors) -> Bookkeeper | None:
    """None leaves the work to torch's operators, which are all that a tracer can follow."""
    if problem.score_mod is None:
        for keeper in offered_on(problem.device, problem.backend):
            if are_plain(tensors) and _is_sound(keeper, problem.device):
                return keeper
    return None


def check_contents(problem: Problem, tensors: Tensors) -> None:
    (bookkeeper_for(problem, tensors) or values).check_contents(problem, tensors)


@functools.cache
def offered_on(device: torch.device, backend_option: str | None) -> tuple[Bookkeeper, ...]:
    """By the backends that the caller has not ruled out."""
    ruled_out = parse_backends(backend_option)[1]
    backends = [x for name, x in installed_backends().items() if name not in ruled_out]
    offers = [hooks_of(x).bookkeeper(device) for x in backends]
    return tuple(keeper for keeper in offers if keeper is not None)


def _is_sound(keeper: Bookkeeper, device: torch.device) -> bool:
    """Tries it once on each device. That waits for the device, which a capture forbids."""
    if (verdict := _verdicts.get((keeper, device))) is not None:
        return verdict
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    try:
        fault = "" if _passes_a_trial(keeper, device) else "they put tokens in the wrong places"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A call that any backend could run must not need a compiler.
        fault = f"{type(error).__name__}: {error}"
    if fault:
        warnings.warn(
            f"attnfuse will check lengths and append to caches on {device} in many small launches, "
            f"since its kernels for that fail there: {fault}",
            FallbackWarning,
            stacklevel=1,
        )
    return _verdicts.setdefault((keeper, device), not fault)


def _passes_a_trial(keeper: Bookkeeper, device: torch.device) -> bool:
    """Sequences 0 and 1 share their pages, and 2 is empty. Each adds enough to need a new page."""
    floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
    before = torch.arange(10 * 4 * 8, **floats).view(10, 1, 4, 8)
    starts, slots = [6, 5, 0], torch.tensor([1, 2, 0], device=device)
    cache = SimpleNamespace(keys=before.clone(), values=-before, max_len=12)
    vars(cache).update(key_scales=None, value_scales=None, key_centers=None)
    vars(cache).update(dropped=None, window=None, max_rollback=0)
    cache.lengths = torch.tensor(starts, device=device)
    cache.table = torch.tensor([[2, 0, 0], [2, 0, 0], [0, 0, 0]], device=device)
    k = torch.arange(3 * 4 * 8, **floats).view(3, 1, 4, 8) + 0.5
    new = Tensors(k, k, -k)
    step = Problem.of(new, Options())
    keeper.check_contents(step, new._replace(kv_lens=slots))
    append = keeper.place(cache, slots, step, new, cache.max_len)
    table = append.page_table(cache.max_len)
    append.write(clear=False)
    append.commit()

    held = before[[2, 0]].view(8, 8)
    for b, slot in enumerate(slots.tolist()):
        expected = torch.cat([held[: starts[slot]], k[b, 0]])
        for pool, pages in ((cache.keys, table[b]), (-cache.values, cache.table[slot])):
            found = pool[pages.clamp(0, len(pool) - 1)].view(-1, 8)[: int(cache.lengths[slot])]
            if not torch.equal(found, expected):
                return False
    return True
