"""Attention in plain torch: the definition that every other backend is tested against."""

from attnfuse_core import Priority, Problem, Support, Trait
from attnfuse_core.call import FLOATS
from attnfuse_core.definition import FEATURES
from attnfuse_reference.definition import backward, forward, forward_fp8

__all__ = ["SUPPORT", "backward", "forward", "forward_fp8", "kernel_name", "priority", "refusals"]

SUPPORT = Support(
    device_types=None,
    dtypes=FLOATS,
    features=FEATURES,
    traits={Trait.QUADRATIC, Trait.DEFINITION, Trait.DEFINED_DROPOUT},
)


def refusals(problem: Problem) -> list[str]:
    return SUPPORT.refusals(problem)


def priority(problem: Problem) -> int:
    return Priority.LAST_RESORT


def kernel_name(problem: Problem) -> str:
    return "torch"
