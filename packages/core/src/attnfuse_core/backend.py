"""What a backend is."""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnfuse_core.bookkeeping import Bookkeeper, StepKernel
from attnfuse_core.call import Gradients, Outputs, Tensors
from attnfuse_core.features import Feature, Trait
from attnfuse_core.problem import Problem


class Priority(enum.IntEnum):
    """Landmarks for `Backend.priority`. Any integer will do, and the highest is asked first."""

    LAST_RESORT = 0
    GENERAL = 100  # fused kernels that were tuned for other calls than this one
    TUNED = 200
    PROVEN = 250  # in wide use for just this call; a kernel must be measured faster to pass it
    VENDOR = 300  # tuned by the device's maker


@dataclass(frozen=True)
class Support:
    """What a backend declares that it does. Anything else, a new feature too, is refused."""

    device_types: Collection[str] | None  # None for all
    dtypes: Collection[torch.dtype]
    features: Collection[Feature]
    max_head_dim: int | None = None
    traits: Collection[Trait] = ()
    # On these device types, it must match the reference on a small case of each new kind of call.
    checked_on: Collection[str] = ()
    # The modules besides torch that make its kernels. A new `__version__` voids those verdicts.
    libraries: Collection[str] = ()

    def runs_on(self, device: torch.device) -> bool:
        return self.device_types is None or device.type in self.device_types

    def refusals(self, problem: Problem) -> list[str]:
        if not self.runs_on(problem.device):
            return [f"runs on {' or '.join(self.device_types or ())}, not on {problem.device.type}"]
        reasons = []
        if problem.dtype not in self.dtypes:
            reasons.append(f"does not support {problem.dtype}")
        elif any(bias.dtype not in (*self.dtypes, torch.float32) for bias in problem.biases):
            dtypes = " and ".join(str(bias.dtype) for bias in problem.biases)
            reasons.append(f"does not support a bias in {dtypes}")
        widest = max(problem.head_dim, problem.v_head_dim)
        if self.max_head_dim is not None and widest > self.max_head_dim:
            reasons.append(f"head dim {widest} is above {self.max_head_dim}")
        missing = [feature for feature in problem.features if feature not in self.features]
        return reasons + [f"does not support {self._words(x, problem)}" for x in missing]

    def _words(self, feature: Feature, problem: Problem) -> str:
        runs_programs = Feature.SCORE_PROGRAM in self.features
        if feature is Feature.SCORE_MOD and runs_programs and problem.untraced is not None:
            return f"score_mod with {problem.untraced}"
        return feature.value


class Backend(Protocol):
    """A module with these names, listed in the entry-point group `attnfuse.backends`.

    Inputs are checked, but may be empty or have any strides. It may also have any of `Hooks`.

    `priority` and `refusals` must depend on the problem alone, which is how backward finds
    forward's backend. If they only compare its lengths with numbers, one answer serves all the
    lengths that compare alike.
    """

    @property
    def SUPPORT(self) -> Support: ...

    def priority(self, problem: Problem) -> int:
        """How fast it expects to run a problem that `SUPPORT` covers, as a `Priority`."""

    def kernel_name(self, problem: Problem) -> str:
        """Which of the backend's kernels runs the problem, for `explain` and profiles."""

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        """New tensors, shaped like `empty_outputs`.

        With a `score_mod` no op stands around this: Dynamo traces it, and autograd records it.
        """

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        """New tensors, for at least the names in `problem.gradients`. Only with `BACKWARD`."""


class Hooks(NamedTuple):
    """The names that a backend may leave out, each with its default."""

    # Its reasons not to run a problem that `SUPPORT` covers.
    refusals: Callable[[Problem], list[str]] = lambda problem: []
    # On the devices of `SUPPORT.checked_on`, whether this problem needs the check at first use.
    needs_check: Callable[[Problem], bool] = lambda problem: True
    # After a failed check: turns for good to kernels that need none, and says whether it has any.
    fall_back: Callable[[], bool] = lambda: False
    # A quicker `forward` for this kind of call at any length, or None. It may return a plain tuple.
    # A built-in function keeps warm calls out of Python. Only with `Trait.ANY_MEMORY_ORDER`.
    bind: Callable[[Problem, Tensors], Callable[..., Any] | None] = lambda problem, tensors: None
    # One kernel for this kind of a CPU cache's step. The problem has the new tokens' lengths,
    # no sequence may pass the limit, and the flag says to count a window's keys from the first.
    bind_step: Callable[[Problem, Tensors, int, bool], StepKernel] | None = None
    # Its kernels for checks and for a cache's appends.
    bookkeeper: Callable[[torch.device], Bookkeeper | None] = lambda device: None
    # Forward's outputs and their tangents in one pass, from the inputs' tangents by name. It may
    # return None, which leaves them to the general rule.
    tangents: Callable[[Problem, Tensors, Gradients], tuple[Outputs, Outputs] | None] | None = None
    # For a value of `backward=`, the backend that gives those gradients.
    BACKWARDS: Mapping[str, Backend] = {}


_DEFAULT_HOOKS = Hooks._field_defaults


def hooks_of(backend: Backend) -> Hooks:
    return Hooks._make([getattr(backend, name, x) for name, x in _DEFAULT_HOOKS.items()])


def refusals_of(backend: Backend, problem: Problem) -> list[str]:
    """Why the backend will not run the problem, backward included if it is training."""
    return backend.SUPPORT.refusals(problem) or hooks_of(backend).refusals(problem)
