"""Runs a `score_mod` on FlexAttention where that gives a fused kernel, or else on the reference."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.score_mod import flex
from attnfuse.score_mod.checked import checked
from attnfuse_core import Outputs, Problem, Tensors, UnsupportedError, lse_dtype
from attnfuse_ops import BACKENDS, Explanation, selection
from attnfuse_reference.definition import ScoreMod, attend

_PATHS = ("flex", "reference")
_NO_KERNEL = "does not support score_mod"


def call_with_score_mod(score_mod: Any, tensors: Tensors, settings: dict[str, Any]) -> Outputs:
    problem, tensors, reasons = _choose(score_mod, tensors, settings)
    with torch.autocast(problem.device.type, enabled=False):
        if not reasons and problem.backend != "reference":
            return flex.forward(problem, tensors, score_mod)
        if problem.backend is None:
            _warn("; ".join(reasons))
        out, lse = attend(problem, tensors, score_mod)
    return Outputs(out.contiguous(), lse.contiguous())


def explain_score_mod(
    score_mod: ScoreMod, tensors: Tensors, settings: dict[str, Any]
) -> Explanation:
    problem, _, reasons = _choose(score_mod, tensors, settings)
    refused = {name: [_NO_KERNEL] for name in BACKENDS if name not in _PATHS}
    if reasons:
        return Explanation("reference", "torch", refused | {"flex": reasons})
    if problem.backend == "reference":
        return Explanation("reference", "torch", refused)
    return Explanation("flex", "compiled FlexAttention", refused)


def _choose(
    score_mod: ScoreMod, tensors: Tensors, settings: dict[str, Any]
) -> tuple[Problem, Tensors, list[str]]:
    """Checks the call, and lists FlexAttention's reasons to refuse it."""
    if not callable(score_mod):
        raise TypeError(
            "score_mod must be a function of (score, batch, head, q_idx, kv_idx) or None, "
            f"got {type(score_mod).__name__}"
        )
    problem, tensors = checked(tensors, settings)
    forced = problem.backend
    if forced in BACKENDS and forced not in _PATHS:
        raise _refusal(forced, [_NO_KERNEL])
    if forced is not None and forced not in _PATHS:
        raise ValueError(f"backend must be None or one of {_PATHS} with score_mod, got {forced!r}")
    if problem.backward is not None:
        raise UnsupportedError(f"backward={problem.backward!r} {_NO_KERNEL}")

    inputs = [*tensors.differentiable().values(), *_probe(score_mod, problem)]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    reasons = flex.refusals(problem, training)
    if reasons and forced == "flex":
        raise _refusal("flex", reasons)
    return problem, tensors, reasons


def _probe(score_mod: ScoreMod, problem: Problem) -> list[Tensor]:
    """The first score, if there is one. It shows whether a captured tensor wants a gradient."""
    if any(n == 0 for n in (problem.batch, problem.q_heads, problem.q_len, problem.kv_len)):
        return []

    def first_score(score: Tensor, index: Tensor) -> Tensor:
        result = score_mod(score, index, index, index, index)
        if not isinstance(result, Tensor):
            raise TypeError(f"score_mod must return a tensor, got {type(result).__name__}")
        if result.dim() != 0:
            raise ValueError(f"score_mod must return one score, got shape {tuple(result.shape)}")
        return result

    score = torch.zeros(1, dtype=lse_dtype(problem.dtype), device=problem.device)
    return [torch.vmap(first_score)(score, score.long())]


def _refusal(name: str, reasons: list[str]) -> UnsupportedError:
    why = "; ".join(reasons)
    return UnsupportedError(f"backend={name!r} can't run this attention:\n  {name} refuses: {why}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(reasons: str) -> None:
    """Dynamo runs this as it traces."""
    selection.warn_of_reference({"flex": [reasons]})
