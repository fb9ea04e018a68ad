"""Which calls of SDPA we take. Nothing that works on torch may fail or slow down for our sake."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from attnfuse_core import Options, Problem, Tensors, Trait, check_call
from attnfuse_core.symbols import certainly
from attnfuse_ops.calls.activation.second_order import TwiceDifferentiable
from attnfuse_ops.calls.activation.torch_private import (
    example_of,
    has_own_dispatch,
    is_recorded_for_later,
    sdp_flags,
)
from attnfuse_ops.calls.sdpa_form import Form, form_of
from attnfuse_ops.library.autograd import any_tangent, training_settings
from attnfuse_ops.runtime import measurements, selection, tally
from attnfuse_ops.runtime.backends import installed_backends
from attnfuse_ops.runtime.plans import prepare
from attnfuse_ops.torch_private import FUSES_THREE_AXES, is_in_torch_func, is_traced, tree_map

Given = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""query, key, value and attn_mask."""
Settings = tuple[float, bool, float | None, bool]
"""dropout_p, is_causal, scale and enable_gqa."""

_FUSED_ON_GPU = "torch has a fused kernel for it on this GPU"


class ForTorch(NamedTuple):
    reason: str | None  # None for the refusals of `problem`, which take a while to collect.
    is_final: bool = True  # whether it holds for the next call that is like this one
    second_order: Form | None = None  # for the derivatives that torch's kernel lacks
    problem: Problem | None = None

    def in_words(self) -> str:
        return self.reason or _refusals(self.problem)

    def run(self, torchs: Callable[..., Tensor], given: Given, settings: Settings) -> tuple[Tensor]:
        dropout_p, is_causal, scale, enable_gqa = settings
        out = torchs(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if self.second_order is not None:
            out = TwiceDifferentiable.apply(out, self.second_order, *given)
        return (out,)


def fused_on_gpu(given: Given, settings: Settings) -> ForTorch | None:
    """`decide`, if that leaves the call to one of torch's fused kernels on a GPU."""
    way = decide(given, settings)
    return way if isinstance(way, ForTorch) and way.reason == _FUSED_ON_GPU else None


def decide(given: Given, settings: Settings) -> Form | ForTorch:
    if reason := _reason_to_keep_out(given):
        return ForTorch(reason)
    try:
        return _decide(given, settings)
    except (RuntimeError, TypeError, ValueError) as error:
        # torch either takes the call, or raises the error that its callers know.
        return ForTorch(str(error).partition("\n")[0], is_final=False)


def _decide(given: Given, settings: Settings) -> Form | ForTorch:
    query, dropout_p = given[0], settings[0]
    is_fused = _is_fused_on_gpu(given, settings) if query.is_cuda else None
    form = form_of(*given, *settings, is_fused=is_fused)
    is_transformed = is_in_torch_func() or any_tangent(given)
    needs_our_derivatives = is_transformed and not dropout_p
    # Compiled code has no second derivatives, on torch's kernels either.
    lacks_second_order = form.is_fused and form.is_recorded and not is_traced(query)
    second_order = form if lacks_second_order and not (dropout_p or is_transformed) else None
    if query.is_cuda and not needs_our_derivatives:
        if is_fused:
            is_of_interest = tally.OPEN or measurements.table_for(query.device)
            problem = _problem_of(form, given) if is_of_interest else None
            if problem is None or not _is_measured_faster(problem):
                return ForTorch(_FUSED_ON_GPU, True, second_order, problem)
        elif not cuda.math_sdp_enabled():
            return ForTorch("sdpa_kernel leaves no kernel for it")

    tensors = form.tensors(*given)
    modes = [training_settings(tensors)]
    if form.options.dropout:
        # A reentrant checkpoint runs the call without gradients, and then with them.
        modes += [{}, {"gradients": ",".join(tensors.differentiable())}]
    for mode in modes:
        problem, choose = _planned(tensors, form.options._replace(**mode))
        choice = choose()
        traits, is_final = choice.backend.traits, not choice.warnings
        if Trait.QUADRATIC in traits:
            return ForTorch(None, is_final, None, problem)
        # On a GPU, torch's kernels take a call that SDPA would not give them, once it is reshaped.
        if Trait.TORCHS_KERNELS in traits and not needs_our_derivatives and is_fused is not False:
            return ForTorch(None, is_final, second_order, problem)
        if problem.dropout and Trait.DEFINED_DROPOUT not in traits:
            return ForTorch("only torch could replay its dropout", is_final)
    return form


def _problem_of(form: Form, given: Given) -> Problem:
    tensors = form.tensors(*given)
    return _planned(tensors, form.options._replace(**training_settings(tensors)))[0]


def _is_measured_faster(problem: Problem) -> bool:
    """A caller who has switched off one of torch's kernels has chosen among them."""
    seconds = measurements.seconds_for(problem)
    winner = measurements.winner(seconds, measurements.TORCH, installed_backends())
    return winner is not None and all(sdp_flags())


def _is_fused_on_gpu(given: Given, settings: Settings) -> bool:
    """By torch's own rules, which heed `sdpa_kernel`. Its kernels there are as fast as ours."""
    dropout_p, is_causal, _, enable_gqa = settings
    query, key, value, mask = given
    if FUSES_THREE_AXES and query.dim() == key.dim() == value.dim() == 3:
        query, key, value = query[None], key[None], value[None]
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    call = cuda.SDPAParams(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    return (
        cuda.can_use_flash_attention(call)
        or cuda.can_use_efficient_attention(call)
        or cuda.can_use_cudnn_attention(call)
    )


def _reason_to_keep_out(given: Given) -> str | None:
    query = given[0]
    if not (query.is_cpu or query.is_cuda):
        return f"attnfuse has no kernel for {query.device.type}"
    if is_recorded_for_later(query):
        return "an exported program must run without attnfuse"
    for x in given:
        if x is not None and (x.is_nested or has_own_dispatch(x)):
            kind = "a nested tensor" if x.is_nested else type(x).__name__
            return f"{kind} knows only torch's ops"
    if any(certainly(x.numel() == 0) for x in given[:3]):
        return "there is nothing to compute"
    if given[3] is not None and given[3].dim() < 2:
        return "torch takes a mask of one axis on some of its kernels only"
    return None


def _planned(tensors: Tensors, options: Options) -> tuple[Problem, Callable[[], selection.Choice]]:
    """The problem as the route will see it, once the seed has joined in, and its selection."""
    if options.dropout:
        tensors = tensors._replace(seed=torch.empty((), dtype=torch.int64, device=tensors.q.device))
    given = *tensors[:3], *tensors.biases, tensors.mask
    if not (is_in_torch_func() or any(map(is_traced, given))):
        plan = prepare(tensors, options)
        return plan.problem, plan.choose_without_warning
    # These have no memory of their own, and selection on symbols would leave guards. The op
    # selects again as it runs, on the real tensors.
    check_call(tensors, options)
    problem = tree_map(example_of, Problem.of(tensors, options))
    return problem, functools.partial(selection.select, problem)


@functools.lru_cache(maxsize=256)
def _refusals(problem: Problem) -> str:
    backends = installed_backends()
    reasons = [
        f"{name}: {'; '.join(why)}"
        for name, why in selection.explain_problem(problem).refused.items()
        if problem.device.type in (backends[name].SUPPORT.device_types or ())
    ]
    return ". ".join(reasons) or "torch's own kernel is the fastest"
