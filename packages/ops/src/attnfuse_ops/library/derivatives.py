"""Every derivative past the first gradient, by one rule, in memory linear in length.

Each is the gradient of a scalar. The first scalar is

    S0 = <out, grad_out> + <lse, grad_lse>

whose gradient by q, k and v is the backward pass. Each further scalar is the gradient of the last
by some of its inputs, times a direction for each: S1 = <dS0/dq, q.0> + <dS0/dk, k.0> + ...

A path names the inputs of each step, and its result is the last step's gradient:

    q,k,v/grad_out,grad_lse     the forward-mode product, along q.0, k.0 and v.0
    q,k,v/q,k,v,grad_out        the backward pass of the backward pass

S0 is a sum over queries, and so is every scalar after it. The rule therefore has autograd follow
the path through the definition for one block of queries at a time, and adds up the results.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnfuse_reference
from attnfuse_core import (
    Options,
    Outputs,
    Problem,
    Tensors,
    Trait,
    UnsupportedError,
    check_call,
    check_outputs,
    hooks_of,
    lse_dtype,
)
from attnfuse_core.layout import in_memory_order, output_shapes
from attnfuse_ops import torch_private
from attnfuse_ops.library.blocks import Block, blocks_of
from attnfuse_ops.library.schemas import (
    attention_derivative,
    attention_forward,
    attention_with_tangents,
)
from attnfuse_ops.namespace import LIBRARY
from attnfuse_ops.runtime import running
from attnfuse_ops.runtime.backends import installed_backends
from attnfuse_ops.runtime.plans import check_memory, prepare
from attnfuse_reference.definition import Definition

WEIGHTS = ("grad_out", "grad_lse")
Path = tuple[tuple[str, ...], ...]


def shaped_like(name: str) -> str:
    """The argument or result whose shape an input has. A direction has that of what it moves."""
    return name.partition(".")[0]


class Derivative(NamedTuple):
    """A call of `attention_derivative`. With a path of one step, it is `attention_backward`'s."""

    path: Path
    directions: Sequence[Tensor]  # for each name in each step but the last
    weights: Sequence[Tensor | None]  # as `WEIGHTS` names them. None is zero.
    tensors: Tensors

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Derivative":
        text, directions, *rest = arguments
        path = tuple(tuple(step.split(",")) for step in text.split("/"))
        return cls(path, directions, rest[: len(WEIGHTS)], Tensors(*rest[len(WEIGHTS) :]))

    def arguments(self) -> tuple[Any, ...]:
        """The inverse of `of`."""
        text = "/".join(",".join(step) for step in self.path)
        return text, list(self.directions), *self.weights, *self.tensors

    def direction_names(self) -> list[str]:
        return [f"{name}.{n}" for n, step in enumerate(self.path[:-1]) for name in step]

    def inputs(self) -> dict[str, Tensor]:
        """All that the result can be differentiated by."""
        weights = {x: y for x, y in zip(WEIGHTS, self.weights, strict=True) if y is not None}
        directions = dict(zip(self.direction_names(), self.directions, strict=True))
        return self.tensors.differentiable() | weights | directions

    def filled(self, layout: str) -> dict[str, Tensor]:
        """`inputs`, with zeros for a missing weight."""
        q = self.tensors.q
        kinds = output_shapes(self.tensors, layout), (q.dtype, lse_dtype(q.dtype))
        zeros = [q.new_zeros((), dtype=x).expand(shape) for shape, x in zip(*kinds, strict=True)]
        return dict(zip(WEIGHTS, zeros, strict=True)) | self.inputs()

    @property
    def is_forward_mode(self) -> bool:
        """Whether it is the forward-mode product, for which the weights make no difference."""
        return len(self.path) == 2 and all(
            (name in WEIGHTS) == is_last for is_last, step in enumerate(self.path) for name in step
        )


def in_two_calls(*arguments: Any, **settings: Any) -> list[Tensor]:
    """What `attention_with_tangents` means."""
    outputs = attention_forward(*Derivative.of(arguments).tensors, **settings)
    return [*outputs, *attention_derivative(*arguments, **settings)]


def _checked(call: Derivative, options: Options) -> dict[str, Tensor]:
    """Raises on bad input, or else returns `call.filled`."""
    tensors, known = call.tensors, [*call.tensors.differentiable(), *WEIGHTS]
    for n, step in enumerate(call.path):
        if len(set(step) & set(known)) != len(step):
            raise ValueError(f"each step of path must list some of {known} once, got {step}")
        known += [f"{name}.{n}" for name in step]
    names = call.direction_names()
    if len(names) != len(call.directions):
        raise ValueError(f"directions must hold {names}, got {len(call.directions)} tensors")
    check_call(tensors, options)
    if tensors.descale is not None:
        raise UnsupportedError("FP8 attention (descale) has no derivatives: use 16-bit q, k and v")
    check_outputs(tensors, options.layout, **dict(zip(WEIGHTS, call.weights, strict=True)))
    inputs = call.filled(options.layout)
    for name in names:
        x, like = inputs[name], inputs[shaped_like(name)]
        if (x.shape, x.dtype, x.device) != (like.shape, like.dtype, like.device):
            raise ValueError(
                f"direction {name} must have shape {tuple(like.shape)} and dtype {like.dtype} on "
                f"{like.device}, got {tuple(x.shape)} and {x.dtype} on {x.device}"
            )
    return inputs


def _derivative_fake(*arguments: Any, **settings: Any) -> list[Tensor]:
    inputs = _checked(call := Derivative.of(arguments), Options(**settings))
    return [inputs[name].new_empty(inputs[name].shape) for name in call.path[-1]]


def _derivative(*arguments: Any, **settings: Any) -> list[Tensor]:
    return _compute(Derivative.of(arguments), Options(**settings))[1]


def _with_tangents(*arguments: Any, **settings: Any) -> list[Tensor]:
    call, options = Derivative.of(arguments), Options(**settings)
    outputs, tangents = _compute(call, options)
    out, lse = outputs or running.forward(call.tensors, options)
    return [in_memory_order(out, options.out_order), lse.contiguous(), *tangents]


def _compute(call: Derivative, options: Options) -> tuple[Outputs | None, list[Tensor]]:
    """The derivative, and forward's outputs if they came with it."""
    check_memory(inputs := _checked(call, options))
    plan = prepare(call.tensors, options)  # These are forward's options, so this is its backend.
    problem, backend = plan.problem, installed_backends()[plan.choice.name]

    if call.is_forward_mode and (tangents := hooks_of(backend).tangents) is not None:
        given = dict(zip(call.path[0], call.directions, strict=True))
        with running.observed("forward mode", plan.choice, problem):
            fused = tangents(problem, call.tensors, given)
        if fused is not None:
            return fused[0], [fused[1][WEIGHTS.index(x)].contiguous() for x in call.path[-1]]

    if problem.dropout and Trait.DEFINED_DROPOUT not in backend.SUPPORT.traits:
        raise UnsupportedError(_why_dropout_is_lost(problem, plan.choice.name))
    defined = attnfuse_reference.SUPPORT.features
    if unknown := [x.value for x in problem._replace(gradients=()).features if x not in defined]:
        raise UnsupportedError(f"no second or forward-mode derivative is defined with {unknown[0]}")
    with torch_private.autograd_in_a_kernel():
        return None, _sum_over_blocks(call, problem, inputs)


def _why_dropout_is_lost(problem: Problem, name: str) -> str:
    others = [
        each
        for each, x in installed_backends().items()
        if Trait.DEFINED_DROPOUT in x.SUPPORT.traits and not x.SUPPORT.refusals(problem)
    ]
    return (
        f"the {name} backend's dropout can't be replayed, so it has no second or forward-mode "
        f"derivative. Pass dropout=0, or one of the backends {others}"
    )


def _sum_over_blocks(call: Derivative, problem: Problem, inputs: dict[str, Tensor]) -> list[Tensor]:
    # A weight that is zero, and that nothing is differentiated by, adds nothing to any scalar.
    used = {"grad_out", *call.inputs(), *itertools.chain(*call.path)}
    inputs = {name: x.detach() for name, x in inputs.items() if name in used}
    wanted = {name: inputs[name] for name in call.path[-1]}
    totals = {name: x.new_zeros(x.shape, dtype=lse_dtype(x.dtype)) for name, x in wanted.items()}
    for block in blocks_of(problem, call.tensors):
        parts = _follow(call.path, block, call.tensors, inputs)
        for (name, total), part in zip(totals.items(), parts, strict=True):
            block.add(shaped_like(name), total, part)
    return [totals.pop(name).to(x.dtype) for name, x in wanted.items()]


def _follow(
    path: Path, block: Block, tensors: Tensors, inputs: dict[str, Tensor]
) -> Sequence[Tensor]:
    """One block's part of the result."""
    leaves = {}
    for name, whole in inputs.items():
        x = block.part(shaped_like(name), whole)
        x = x.to(lse_dtype(x.dtype), copy=x.is_inference())  # Autograd can't save one of those.
        leaves[name] = x.detach().requires_grad_(any(name in step for step in path))

    defined = Definition(block.problem(), block.tensors(tensors).replaced(leaves), block.indices())
    factors = {"grad_out": defined.out()}
    if "grad_lse" in leaves:
        factors["grad_lse"] = defined.lse(fill=0)[..., 0]
    for n, step in enumerate(path):
        scalar = torch.stack([(x * leaves[name]).sum() for name, x in factors.items()]).sum()
        if not scalar.requires_grad:
            return [torch.zeros_like(leaves[name]) for name in path[-1]]
        by, goes_on = [leaves[name] for name in step], n + 1 < len(path)
        gradients = torch.autograd.grad(scalar, by, create_graph=goes_on, materialize_grads=True)
        factors = {f"{name}.{n}": x for name, x in zip(step, gradients, strict=True)}
    return gradients


LIBRARY.impl("attention_derivative", _derivative, "CompositeExplicitAutograd")
LIBRARY.impl("attention_with_tangents", _with_tangents, "CompositeExplicitAutograd")
torch.library.register_fake(attention_derivative, _derivative_fake, lib=LIBRARY)
torch.library.register_fake(attention_with_tangents, in_two_calls, lib=LIBRARY)
