"""Which calls of SDPA we take. Nothing that works on torch may fail or slow down for our sake."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Options, Problem, Tensors, Trait, check_call
from attnfuse_core.symbols import certainly
from attnfuse_ops import drop_in, selection
from attnfuse_ops.activation.torch_private import (
    example_of,
    has_own_dispatch,
    is_in_torch_func,
    is_traced,
    torch_would_use_math,
)
from attnfuse_ops.autograd import any_tangent, training_settings
from attnfuse_ops.backends import installed_backends
from attnfuse_ops.plans import Plan, prepare
from attnfuse_ops.torch_private import tree_map

Given = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""query, key, value and attn_mask."""
Settings = tuple[float, bool, float | None, bool]
"""dropout_p, is_causal, scale and enable_gqa."""


class Ours(NamedTuple):
    form: drop_in.Form
    plan: Plan | None  # None if the call has to go down the whole route
    # Whether torch would have recorded plain matrix products. Callers may write into their result.
    replaces_math: bool


class ForTorch(NamedTuple):
    # A problem stands for its backends' refusals, which take a while to collect.
    reason: str | Problem
    is_final: bool = True  # whether it holds for the next call that is like this one
    second_order: drop_in.Form | None = None  # for the derivatives that torch's kernel lacks

    def in_words(self) -> str:
        return self.reason if isinstance(self.reason, str) else _refusals(self.reason)


def decide(given: Given, settings: Settings) -> Ours | ForTorch:
    if reason := _reason_to_keep_out(given):
        return ForTorch(reason)
    try:
        form = drop_in.form_of(*given, *settings)
        problem, plan = _problem_of(form.tensors(*given), form.options)
        choice = selection.select(problem) if plan is None else plan.foresee()
    except (RuntimeError, TypeError, ValueError) as error:
        # torch either takes the call, or raises the error that its callers know.
        return ForTorch(str(error).partition("\n")[0], is_final=False)
    traits, is_final = choice.backend.traits, not choice.warnings
    if Trait.QUADRATIC in traits:
        return ForTorch(problem, is_final)
    # Compiled code has no second derivatives, on torch's kernels either.
    is_recorded = problem.training and plan is not None
    dropout_p, is_causal, scale, enable_gqa = settings
    replaces_math = is_recorded and torch_would_use_math(
        *given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    is_transformed = is_in_torch_func() or any_tangent(given)
    has_every_derivative = not problem.dropout or Trait.DEFINED_DROPOUT in traits
    if Trait.TORCHS_KERNELS in traits and not (is_transformed and not problem.dropout):
        can_add = is_recorded and not replaces_math and not dropout_p
        return ForTorch(problem, is_final, form if can_add else None)
    if (replaces_math or is_transformed) and not has_every_derivative:
        return ForTorch("only torch could replay its dropout for more than a first derivative")
    return Ours(form, plan, replaces_math)


def _reason_to_keep_out(given: Given) -> str | None:
    query = given[0]
    if not (query.is_cpu or query.is_cuda):
        return f"attnfuse has no kernel for {query.device.type}"
    for x in given:
        if x is not None and (x.is_nested or has_own_dispatch(x)):
            kind = "a nested tensor" if x.is_nested else type(x).__name__
            return f"{kind} knows only torch's ops"
    if any(certainly(x.numel() == 0) for x in given[:3]):
        return "there is nothing to compute"
    if given[3] is not None and given[3].dim() < 2:
        return "torch takes a mask of one axis on some of its kernels only"
    return None


def _problem_of(tensors: Tensors, options: Options) -> tuple[Problem, Plan | None]:
    """As the route will see it, once autograd and the seed have joined in."""
    if settings := training_settings(tensors):
        options = options._replace(**settings)
    if options.dropout:
        tensors = tensors._replace(seed=torch.empty((), dtype=torch.int64, device=tensors.q.device))
    given = *tensors[:3], *tensors.biases, tensors.mask
    if not (is_in_torch_func() or any(map(is_traced, given))):
        plan = prepare(tensors, options)
        return plan.problem, plan
    # These have no memory of their own, and selection on symbols would leave guards. The op
    # selects again as it runs, on the real tensors.
    check_call(tensors, options)
    return tree_map(example_of, Problem.of(tensors, options)), None


@functools.lru_cache(maxsize=256)
def _refusals(problem: Problem) -> str:
    backends = installed_backends()
    reasons = [
        f"{name}: {'; '.join(why)}"
        for name, why in selection.explain_problem(problem).refused.items()
        if problem.device.type in (backends[name].SUPPORT.device_types or ())
    ]
    return ". ".join(reasons) or "torch's own kernel is the fastest"
