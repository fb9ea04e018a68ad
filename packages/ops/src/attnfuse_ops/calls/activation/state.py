"""The switches that decide whose a call is: ours, and those of `sdpa_kernel`.

Checkpointing runs forward a second time, and that run must drop the same elements, save the same
tensors and round the same way. The switches may have moved since, so each call leaves a note of
them on every checkpoint around it, for its recomputation to obey.

No call is seen while our kernel is out of the dispatcher, so a count of calls can be off. Where it
matters most, a note is therefore filed under something that any right recomputation repeats: the
count of saved tensors if the call saves, and the generator's state if it draws.
"""

import ctypes
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from attnfuse_ops._native import wants_gradients
from attnfuse_ops.calls.activation.registration import Registration
from attnfuse_ops.calls.activation.torch_private import (
    Checkpoint,
    Flags,
    checkpoints_around,
    count_dispatch_modes,
    may_be_checkpointed,
    sdp_flags,
)

Switches = tuple[bool, Flags]
"""Whether attnfuse is active, and what `sdpa_kernel` allows."""

is_on = False  # for every thread
IS_ON_LOCALLY = ContextVar("is_on_locally", default=False)
registration: Registration | None = None  # made by the first activation

_COMPILED = "compiled"


class _Notes:
    """What one checkpoint's calls saw. It is an attribute of that, so they go together."""

    def __init__(self) -> None:
        self.seen: dict[Hashable, Switches] = {}
        # In forward, and in each recomputation: the calls of `activate`, and those of SDPA since.
        self.activations: Counter[Hashable] = Counter()
        self.calls: Counter[Hashable] = Counter()
        self.holds_kernel = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Notes":
        attributes = vars(checkpoint.owner)
        return attributes.get("attnfuse_notes") or attributes.setdefault("attnfuse_notes", cls())

    def was_on(self, name: Hashable) -> bool:
        """For a call with no note of its own. Forward may have run it compiled, or not compiled.

        Or else our kernel was not there to see it.
        """
        return any(on for other, (on, _) in self.seen.items() if _COMPILED in (name, other))


def is_on_here() -> bool:
    return is_on or IS_ON_LOCALLY.get()


def may_run_again() -> bool:
    """Whether this may be a checkpoint's forward, or its recomputation."""
    return may_be_checkpointed() and not torch.is_inference_mode_enabled()


def for_call(given: tuple[Any, ...], dropout_p: float, flags: Flags) -> Switches:
    """What a call of SDPA must obey, if it `may_be_checkpointed`. `flags` are the current ones."""
    checkpoints = _checkpoints()
    drawn = _generator_state(given[0].device) if dropout_p and checkpoints else None

    def names_in(checkpoint: Checkpoint) -> list[Hashable]:
        notes, run = _Notes.of(checkpoint), checkpoint.recomputation
        notes.calls[run] += 1
        count = "call", notes.activations[run], notes.calls[run]
        if checkpoint.saved is not None and wants_gradients(given):
            return [("saves", checkpoint.saved)]
        if drawn is None:
            return [count]
        # A selective recomputation skips the draws that it has saved, so it may need the count.
        may_count = run is None or count_dispatch_modes()
        return [("draws", drawn), count] if may_count else [("draws", drawn)]

    return _as_in_forward(checkpoints, names_in, flags)


def restart_counts() -> None:
    """For `activate` inside a checkpoint. Only the recomputation may see the calls before it."""
    for checkpoint in _checkpoints() if may_be_checkpointed() else ():
        notes = _Notes.of(checkpoint)
        notes.activations[checkpoint.recomputation] += 1
        notes.calls[checkpoint.recomputation] = 0


def is_on_for_compiled_code() -> bool:
    """Its calls can't be told apart, so all that a checkpoint makes go the way of the first."""
    if registration is None or not registration.holders or not may_be_checkpointed():
        return is_on_here()
    return _as_in_forward(_checkpoints(), lambda _: [_COMPILED], sdp_flags())[0]


def _checkpoints() -> list[Checkpoint]:
    assert registration is not None
    return checkpoints_around(registration.first_node)


def _as_in_forward(
    checkpoints: list[Checkpoint], names_in: Callable[[Checkpoint], list[Hashable]], flags: Flags
) -> Switches:
    """Obeys the first note that it finds for the call, and leaves one on each forward."""
    assert registration is not None
    places = [(x, _Notes.of(x), name) for x in checkpoints for name in names_in(x)]
    switches = next((notes.seen[name] for _, notes, name in places if name in notes.seen), None)
    if switches is None:
        is_recomputing = any(x.is_surely_recomputing for x in checkpoints)
        was_on = is_recomputing and any(notes.was_on(name) for _, notes, name in places)
        switches = was_on if is_recomputing else is_on_here(), flags
    for checkpoint, notes, name in places:
        if checkpoint.recomputation is None:
            notes.seen.setdefault(name, switches)
            if switches[0] and not notes.holds_kernel:
                notes.holds_kernel = True
                registration.hold(notes)
    return switches


def _generator_state(device: torch.device) -> int | None:
    if device.type == "cpu":
        state: Tensor = torch.get_rng_state()
    elif device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        state = torch.cuda.get_rng_state(device)
    else:
        return None
    return hash(ctypes.string_at(state.data_ptr(), state.numel()))
