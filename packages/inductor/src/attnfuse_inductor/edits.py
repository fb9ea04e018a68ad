"""Respells assignments to part of the scores as the steps that the matcher knows.

`s[index] = s[index] + bias`, through any reshapes, adds a bias that is 0 elsewhere.
`s[index] = number` is a `masked_fill`.
"""

import operator

import torch
from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.builder import Builder, all_or_nothing, aten
from attnfuse_inductor.calls import TorchCall, is_plain_tensor, same, same_numel, shape_of, value_of
from attnfuse_inductor.effects import is_pure
from attnfuse_inductor.modes import Mode
from attnfuse_inductor.search import Softmax
from attnfuse_inductor.sites import Refusal


def respell_assignments(modes: dict[Node, Mode]) -> None:
    """Replaces each that it can, and records the modes of the new nodes."""
    softmaxes = filter(None, map(Softmax.at, modes))
    scores = {x for softmax in softmaxes for path in softmax.paths_from_products() for x in path}
    for node in [x for x in modes if x.target is operator.setitem and x.args[0] in scores]:
        call = TorchCall.of(node)
        target, index, value = call.input, call.arg(1), call.arg(2)
        if node.users or not is_plain_tensor(target):
            continue
        steps = _steps_from_part(node) if isinstance(value, Node) else []
        if any(modes[step] != modes[node] for step in steps):
            continue
        try:
            with all_or_nothing() as created:
                build = Builder(node, created, {}, like=target)
                if type(value) in (int, float):
                    hidden = _scattered(build, target, index, True, torch.bool)
                    build.fresh(aten.masked_fill_.Scalar, target, hidden, value)
                elif steps:
                    build.fresh(aten.add_.Tensor, target, _bias(build, target, index, steps))
        except Refusal:
            continue
        modes.update(dict.fromkeys(created, modes[node]))
        for old in [node, *reversed(steps)] if created else ():
            node.graph.erase_node(old)


def _steps_from_part(assignment: Node) -> list[Node]:
    """`s[index]` and the steps from it to the assigned value, if they only add and reshape."""
    call = TorchCall.of(assignment)
    target, index, steps = call.input, call.arg(1), [call.arg(2)]
    cuts = index if isinstance(index, tuple) else (index,)
    if not all(cut is ... or type(cut) in (int, slice) for cut in cuts):
        return []
    while is_plain_tensor(steps[0]) and len(steps[0].users) == 1:
        step = TorchCall.of(steps[0])
        if step.name == "getitem" and step.input is target and step.arg(1) == index:
            return steps if _is_undisturbed(steps, assignment) else []
        if not is_plain_tensor(step.input) or not same_numel(step.node, step.input):
            break
        is_sum = step.name == "add" and len(step.node.args) == 2 and not step.node.kwargs
        is_reshape = step.name == "reshape" and ax.is_view(step)
        if not (is_reshape or (is_sum and is_plain_tensor(step.other))):
            break
        steps.insert(0, step.input)
    return []


def _is_undisturbed(steps: list[Node], assignment: Node) -> bool:
    """Whether nothing is written from the first step to the assignment, but by `s[index] += b`."""
    node = steps[0]
    while node is not assignment:
        if not is_pure(node) and not (node is steps[-1] and node.next is assignment):
            return False
        node = node.next
    return any(TorchCall.of(step).name == "add" for step in steps)


def _bias(build: Builder, target: Node, index: object, steps: list[Node]) -> Node:
    """All that the steps add, as a tensor that broadcasts to the target."""
    total: Node | None = None
    for call in map(TorchCall.of, steps[1:]):
        if call.name == "add":
            # The terms are small. In any other order, their sum would be copied to reshape it.
            term = build.call(aten.contiguous.default, call.other)
            total = term if total is None else build.call(aten.add.Tensor, total, term)
        elif total is not None:
            whole = build.call(aten.expand.default, total, _sizes(build, call.input))
            total = build.call(aten.reshape.default, whole, _sizes(build, call.node))
    assert total is not None
    part, shape = shape_of(steps[0]), shape_of(target)
    if len(part) == len(shape) and all(map(same, part, shape)):
        return total
    return _scattered(build, target, index, total, value_of(total).dtype)


def _scattered(
    build: Builder, like: Node, index: object, value: object, dtype: torch.dtype
) -> Node:
    """Zeros in the shape of `like`, with the value at the index."""
    device = value_of(like).device
    zeros = build.fresh(aten.zeros.default, _sizes(build, like), dtype=dtype, device=device)
    build.fresh(operator.setitem, zeros, index, value)
    return zeros


def _sizes(build: Builder, node: Node) -> list[int | Node]:
    return [build.size(ax.expression(size)) for size in shape_of(node)]
