"""The ring and all_gather as a pair of ops, with their collectives inside.

If traced, they would give each rank a different graph, growing with the group's size, and the
compiler would save every received block for backward instead of sending it round again.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnfuse_core import Options, Outputs, Problem, Tensors, empty_outputs
from attnfuse_distributed import all_gather, ring
from attnfuse_distributed.blocks import ScoreBlock
from attnfuse_distributed.checks import unsharded
from attnfuse_distributed.group import Group
from attnfuse_distributed.heads import Named, in_passes
from attnfuse_distributed.partial import BlockCall, GradientSummer, OutputMerger
from attnfuse_ops.library.schemas import RESULT_ARGUMENTS, option_arguments
from attnfuse_ops.runtime.plans import prepare

_STRATEGIES: dict[str, Any] = {"ring": ring, "all_gather": all_gather}

_OPTIONS = (
    *("layout", "scale", "causal", "window_left", "window_right", "align", "softcap", "dropout"),
    *("return_lse", "backend", "gradients", "deterministic", "backward"),
)
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? alibi, Tensor? sinks, Tensor? seed, "
    f"*, str group, int rank, int size, str strategy, str order, {option_arguments(_OPTIONS)}"
)
_INPUTS = ("q", "k", "v", "alibi", "sinks", "seed")
_BACKWARD_INPUTS = ("grad_out", "grad_lse", "out", "lse", *_INPUTS)

_LIBRARY = torch.library.Library("attnfuse", "FRAGMENT")
# Kept out of automatic CUDA graphs, since the other ranks may not be capturing.
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
_LIBRARY.define(f"context_parallel_forward({_CALL}) -> (Tensor, Tensor)", tags=_TAGS)
_LIBRARY.define(f"context_parallel_backward({RESULT_ARGUMENTS}, {_CALL}) -> Tensor[]", tags=_TAGS)

context_parallel_forward = torch.ops.attnfuse.context_parallel_forward.default
context_parallel_backward = torch.ops.attnfuse.context_parallel_backward.default


def _tensors(named: Named) -> Tensors:
    return Tensors(**{name: named[name] for name in _INPUTS})


def _run(
    work: Callable[..., Named],
    named: Named,
    *,
    group: str,
    rank: int,
    size: int,
    strategy: str,
    order: str,
    **settings: Any,
) -> dict[str, Tensor]:
    stand_ins = unsharded(_tensors(named), settings.get("layout", "bhsd"), size)
    whole = prepare(stand_ins, Options(**settings)).problem
    if whole.backend is not None or whole.backward is not None:
        # Every rank checks every rank's blocks, so that all raise together and none hangs.
        for block in _kinds_of_block(whole, size, strategy, order):
            BlockCall.of(whole, stand_ins, block).choice()
    run = functools.partial(work, _STRATEGIES[strategy], Group(group, rank, size), order)
    return in_passes(run, whole, named)


@functools.lru_cache(maxsize=256)
def _kinds_of_block(whole: Problem, size: int, strategy: str, order: str) -> list[ScoreBlock]:
    kinds = {
        (block.shape, block.left, block.right, block.align, block.far_diagonal is None): block
        for rank in range(size)
        for block in _STRATEGIES[strategy].blocks_of(whole, rank, size, order)
    }
    return list(kinds.values())


def _attend(strategy: Any, group: Group, order: str, whole: Problem, named: Named) -> Named:
    merged = OutputMerger(whole, _tensors(named))
    strategy.forward(merged, group, order)
    return merged.result()._asdict()


def _sum_gradients(strategy: Any, group: Group, order: str, whole: Problem, named: Named) -> Named:
    outputs = Outputs(named["out"], named["lse"])
    summed = GradientSummer(whole, _tensors(named), outputs, named["grad_out"], named["grad_lse"])
    return summed.result(*strategy.backward(summed, group, order))


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, ...]:
    return tuple(_run(_attend, dict(zip(_INPUTS, inputs, strict=True)), **settings).values())


def _backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    named = dict(zip(_BACKWARD_INPUTS, inputs, strict=True))
    return list(_run(_sum_gradients, named, **settings).values())


def _forward_fake(*inputs: Any, layout: str = "bhsd", **settings: Any) -> tuple[Tensor, ...]:
    return tuple(empty_outputs(_tensors(dict(zip(_INPUTS, inputs, strict=True))), layout))


def _backward_fake(*inputs: Any, gradients: str, **settings: Any) -> list[Tensor]:
    named = dict(zip(_BACKWARD_INPUTS, inputs, strict=True))
    return [named[name].new_empty(named[name].shape) for name in gradients.split(",")]


def _save(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Outputs
) -> None:
    ctx.settings = keyword_only_inputs
    ctx.save_for_backward(*output, *inputs)
    if not ctx.settings["return_lse"]:
        ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [name for name, needs in zip(_INPUTS, ctx.needs_input_grad, strict=True) if needs]
    settings = ctx.settings | {"gradients": ",".join(wanted)}
    incoming = grad_out, grad_lse if settings["return_lse"] else None
    results = context_parallel_backward(*incoming, *ctx.saved_tensors, **settings)
    return tuple(map(dict(zip(wanted, results, strict=True)).get, _INPUTS))


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("context-parallel attention has no second derivative")


_LIBRARY.impl("context_parallel_forward", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("context_parallel_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(context_parallel_forward, _forward_fake, lib=_LIBRARY)
torch.library.register_fake(context_parallel_backward, _backward_fake, lib=_LIBRARY)
torch.library.register_autograd(
    context_parallel_forward, _differentiate, setup_context=_save, lib=_LIBRARY
)
torch.library.register_autograd(context_parallel_backward, _refuse_second_derivative, lib=_LIBRARY)
