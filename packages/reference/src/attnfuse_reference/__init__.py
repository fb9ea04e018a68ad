"""Attention in plain torch: the definition that every other backend is tested against."""

from attnfuse_core import Feature, Problem
from attnfuse_reference.definition import backward, forward, forward_fp8

__all__ = ["backward", "forward", "forward_fp8", "kernel_name", "refusals"]


def refusals(problem: Problem) -> list[str]:
    """The reference takes every call on any device, except that pages are for inference."""
    refused = Feature.PAGED_GRADIENT
    return [f"does not support {refused.value}"] if refused in problem.features else []


def kernel_name(problem: Problem) -> str:
    return "torch"
