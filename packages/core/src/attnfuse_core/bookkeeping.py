"""The work around attention that looks into lengths and pages: checking them, and appending.

In torch's operators that is dozens of small launches, which on a GPU take longer than decoding
does. So a backend may offer kernels for it, whichever backend then attends. On a CPU it
may instead offer one kernel for a cache's whole step, its own attention included.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnfuse_core.call import Tensors
from attnfuse_core.problem import Problem
from attnfuse_core.store import Store

# The most tokens that a sequence of a cache with a window can add in place, and take back again.
SHORT_STEP = 16
# A token's scale takes its largest magnitude to this.
LARGEST_STORED = {torch.int8: 127, torch.float8_e4m3fn: 448}
# A sequence's keys have a center: for each channel, the median of three tokens of its first step,
# from this one on, as token 0 is often unlike the rest. A shorter step repeats its last token.
FIRST_CENTER_TOKEN = 1
# A key is stored relative to the center only if that makes its scale this many times smaller.
CENTER_GAIN = 2


class Append(Protocol):
    """New tokens that have their places in a cache. Making one changes nothing."""

    @property
    def ends(self) -> Tensor:
        """The lengths of the step's sequences after it, less the pages that they had dropped."""

    @property
    def longest(self) -> int | None:
        """The largest of `ends`, where the host knows it."""

    @property
    def is_even(self) -> bool:
        """Whether the host knows that they are all equal."""

    @property
    def can_clear(self) -> bool:
        """Whether `write` can keep the promise of `Problem.finite_padding`."""

    @property
    def key_centers(self) -> Tensor | None:
        """Those of the step's sequences, if the cache has any. They are ready after `write`."""

    def page_table(self, span: int) -> Tensor:
        """That of the step's sequences, as far as `span` tokens. It is ready after `write`."""

    def write(self, clear: bool) -> None:
        """Puts the tokens past the ends of their sequences, where they do not count yet."""

    def commit(self) -> None:
        """Stores the new lengths and pages, and drops old ones: all of that, or none of it."""


class Tape(Protocol):
    """Runs a step, or where it can, repeats an earlier step's launches on the new inputs."""

    def __call__(self, step: Callable[[], Any], inputs: Sequence[Tensor], /) -> Any:
        """Its steps may differ only in their inputs' strides, addresses and values."""


class Bookkeeper(Protocol):
    """What a backend's `bookkeeper(device)` returns. Nothing here may wait for the device."""

    def check_contents(self, problem: Problem, tensors: Tensors) -> None:
        """Asserts on the device what `attnfuse_core.values.check_contents` requires."""

    def place(
        self, cache: Store, slots: Tensor | None, step: Problem, new: Tensors, limit: int
    ) -> Append:
        """`step` describes the new tokens alone, and no sequence may grow past `limit`.

        It checks their contents too. A step that fails an assertion adds nothing.
        """

    def new_tape(self) -> Tape:
        """For one kind of step."""


class WrittenStep(Protocol):
    """A step whose tokens lie in the cache, but do not count yet."""

    @property
    def fresh_pages(self) -> list[int]:
        """The pages that it took, which look free until it commits."""

    def attend(self) -> tuple[Tensor, Tensor]: ...

    def commit(self) -> None: ...


class StepKernel(Protocol):
    """What a backend's `bind_step` returns. It is given no step that is long for a window."""

    def __call__(
        self, cache: Store, slots: Tensor | None, new: Tensors, promised: list[int] | None, /
    ) -> Any:
        """Takes the step and returns `(out, lse)`, or changes nothing and returns None if it can't.

        Beside other threads' steps, it keeps off the pages that they were `promised`, and returns a
        `WrittenStep`, so that its caller can drop the cache's locks while it attends.
        """
