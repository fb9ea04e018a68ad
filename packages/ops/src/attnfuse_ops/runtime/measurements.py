"""What `attnfuse run --tune` measured: for each kind of call, the seconds that each backend took.

A process reads them once for each device, so its choices never change, and backward finds
forward's backend.
"""

import functools
import itertools
import json
import os
from collections.abc import Collection
from pathlib import Path

import torch
import torch.distributed as dist

from attnfuse_core import Problem, ScoreTerm
from attnfuse_ops.runtime.backends import installed_backends
from attnfuse_ops.runtime.first_use import record
from attnfuse_ops.runtime.lengths import with_lengths
from attnfuse_ops.torch_private import default_store

TORCH = "torch's own"
"""Stands for SDPA as it is, among the names of backends."""

Seconds = dict[str, float]

_MARGIN = 1.05  # A smaller lead may be noise.


def is_tunable(problem: Problem) -> bool:
    """A batch-invariant call must run the same way in any batch, and a ring's in any block."""
    is_programmed = problem.score_mod is not None or problem.score_program is not None
    is_here = problem.device.type in ("cpu", "cuda") and (not problem.gpu or problem.gpu.present)
    return is_here and not (is_programmed or problem.batch_invariant or problem.partial)


def seconds_for(problem: Problem) -> Seconds:
    table = is_tunable(problem) and table_for(problem.device)
    return table.get(kind_of(problem), {}) if table else {}


def winner(seconds: Seconds, usual: str, rivals: Collection[str]) -> str | None:
    """The fastest of the rivals, if it clearly beat the usual choice."""
    best = min(seconds.keys() & rivals, key=seconds.__getitem__, default=None)
    return best if best and seconds[best] * _MARGIN <= seconds.get(usual, 0) else None


def kind_of(problem: Problem) -> str:
    """Sizes count as the next power of two. Lengths are only compared, as selection asks."""

    def rounded(size: int) -> int:
        return next(2**n for n in itertools.count() if size <= 2**n)

    def for_any_batch(term: ScoreTerm) -> ScoreTerm:
        return term._replace(shape=(rounded(term.shape[0]), *term.shape[1:]))

    problem = with_lengths(problem, rounded(problem.q_len), rounded(problem.kv_len))
    kind = problem._replace(
        device=torch.device(problem.device.type),
        batch=rounded(problem.batch),
        left=problem.left and rounded(problem.left),
        right=problem.right and rounded(problem.right),
        biases=tuple(map(for_any_batch, problem.biases)),
        mask=problem.mask and for_any_batch(problem.mask),
        # Checkpointing runs a call without gradients and then with them, and needs one mask.
        gradients=() if problem.dropout else problem.gradients,
        backend=None,
    )
    return repr(kind)


def keep(problem: Problem, seconds: Seconds) -> None:
    """For later processes."""
    kind = kind_of(problem)
    path = _folder_for(problem.device) / f"{record.digest(kind)}.json"
    record.write_whole(path, {"kind": kind, "seconds": seconds})


@functools.cache
def table_for(device: torch.device) -> dict[str, Seconds]:
    """Ranks of one job take the table of whichever asks first, and so choose alike."""
    if not _is_rank():
        # A rank that has not joined its group yet can't know what the others have.
        return _read(device) if os.environ.get("WORLD_SIZE", "1") == "1" else {}
    key = f"attnfuse/measurements/{device.type}"
    try:
        agreed = default_store().compare_set(key, "", json.dumps(_read(device)))
    except dist.DistError:  # The rank that held the store has finished.
        return {}
    table: dict[str, Seconds] = json.loads(agreed)
    return table


def _read(device: torch.device) -> dict[str, Seconds]:
    table = {}
    for path in _folder_for(device).glob("*.json") if _root().is_dir() else ():
        match record.read_whole(path):
            case {"kind": str(kind), "seconds": dict(seconds)}:
                table[kind] = {name: x for name, x in seconds.items() if isinstance(x, float)}
    return table


def _root() -> Path:
    return record.folder() / "measurements"


def _folder_for(device: torch.device) -> Path:
    """It is named for all that the times depend on, so they expire when any of that changes."""
    backends = installed_backends().items()
    about = {
        name: record.versions_of(x, device) for name, x in backends if x.SUPPORT.runs_on(device)
    }
    return _root() / record.digest([about, device.type == "cpu" and torch.get_num_threads()])


def _has_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake"


def _is_rank() -> bool:
    return _has_a_group() and not _inherited_a_group


def _after_fork() -> None:
    """A data loader's worker must not speak on its parent's connection to the store."""
    global _inherited_a_group
    _inherited_a_group = _has_a_group()


_inherited_a_group = False
os.register_at_fork(after_in_child=_after_fork)
