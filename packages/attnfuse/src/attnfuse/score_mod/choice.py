"""Runs a `score_mod` on FlexAttention where that gives a fused kernel, or else on the reference."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.score_mod import flex
from attnfuse_core import Feature, Outputs, Problem, Tensors, UnsupportedError, lse_dtype
from attnfuse_ops import BACKENDS, Explanation, selection
from attnfuse_ops.traced_checks import checked
from attnfuse_reference.definition import ScoreMod, attend

_NO_KERNEL = "does not support score_mod"
_KERNELS = {"flex": "compiled FlexAttention", "reference": "torch"}


def call_with_score_mod(score_mod: Any, tensors: Tensors, settings: dict[str, Any]) -> Outputs:
    problem, tensors = checked(tensors, settings)
    chosen, refused = _choose(score_mod, problem, tensors)
    with torch.autocast(problem.device.type, enabled=False):
        if chosen == "flex":
            return flex.forward(problem, tensors, score_mod)
        if problem.backend != "reference":
            _warn("; ".join(refused.get("flex", ["is not named in backend"])))
        out, lse = attend(problem, tensors, score_mod)
    return Outputs(out.contiguous(), lse.contiguous())


def explain_score_mod(score_mod: Any, tensors: Tensors, settings: dict[str, Any]) -> Explanation:
    chosen, refused = _choose(score_mod, *checked(tensors, settings))
    return Explanation(chosen, _KERNELS[chosen], refused)


def _choose(score_mod: Any, problem: Problem, tensors: Tensors) -> tuple[str, dict[str, list[str]]]:
    """The first backend that takes the call, and the reasons of each that refuses it."""
    if not callable(score_mod):
        raise TypeError(
            "score_mod must be a function of (score, batch, head, q_idx, kv_idx) or None, "
            f"got {type(score_mod).__name__}"
        )
    if problem.backward is not None:
        raise UnsupportedError(f"backward={problem.backward!r} {_NO_KERNEL}")
    forced, names = problem.backend, problem.candidates(_KERNELS)
    if any(name not in _KERNELS and name not in BACKENDS for name in names):
        raise ValueError(f"backend must be None, 'flex' or 'reference' here, got {forced!r}")

    inputs = [*tensors.differentiable().values(), *_probe(score_mod, problem)]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if training and problem.page_size is not None:
        raise UnsupportedError(f"no backend supports {Feature.PAGED_GRADIENT.value}")
    refused = {name: [_NO_KERNEL] for name in BACKENDS if name not in _KERNELS}
    if reasons := flex.refusals(problem, training):
        refused["flex"] = reasons
    for name in names:
        if name not in refused:
            return name, refused
    raise selection.refusal(forced, {name: refused[name] for name in names})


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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(reasons: str) -> None:
    """Dynamo runs this as it traces."""
    selection.warn_of_reference({"flex": [reasons]})
