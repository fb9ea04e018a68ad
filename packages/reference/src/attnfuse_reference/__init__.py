"""Attention in plain torch: the definition that every other backend is tested against."""

from attnfuse_core import Problem
from attnfuse_reference.definition import backward, forward

__all__ = ["backward", "forward", "kernel_name", "refusals"]


def refusals(problem: Problem) -> list[str]:
    """None: the reference takes every valid call, on any device."""
    return []


def kernel_name(problem: Problem) -> str:
    return "torch"
