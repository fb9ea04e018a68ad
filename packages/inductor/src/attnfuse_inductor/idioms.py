"""Recognises the small side computations that code does around a softmax."""

import math
from typing import Any

from torch.fx import Node

from attnfuse_inductor.calls import TorchCall, is_tensor, same, shape_of

_AROUND_MAXIMUM = {"max", "amax", "values", "getitem", "detach", "reshape", "cast", "clone"}


def maximum_behind(arg: Any, scores: Node) -> list[Node]:
    """The nodes from the scores' own maximum down to `arg`, if that is what `arg` is."""
    nodes = []
    while isinstance(arg, Node) and (call := TorchCall.of(arg)).name in _AROUND_MAXIMUM:
        nodes.append(arg)
        if call.name in ("max", "amax"):
            return nodes[::-1] if call.input is scores and not is_tensor(call.other) else []
        if call.name == "getitem" and not is_tensor(call.input) and call.arg(1) != 0:
            break
        arg = call.input
    return []


def hidden_row_test(condition: Node, logits: Node, dim: int, probabilities: Node) -> list[Node]:
    """The nodes of a condition that holds just where a row is hidden whole, if it is one."""
    call = TorchCall.of(condition)
    if call.name == "isnan":
        return [condition] if call.input is probabilities else []
    steps = [call]
    while steps[-1].name in ("not", "any", "all") and is_tensor(steps[-1].input):
        steps.append(TorchCall.of(steps[-1].input))
    *logic, test = steps
    is_hidden = test.name == "isneginf" or (test.name == "eq" and test.other == -math.inf)
    names = [step.name for step in logic]
    if not is_hidden or test.input is not logits or names not in (["all"], ["not", "any", "not"]):
        return []
    reduction, rank = logic[len(logic) // 2], len(shape_of(logits))
    over_keys = reduction.arg(1, "dim") in (dim, dim - rank) and reduction.arg(2, "keepdim")
    return [step.node for step in reversed(steps)] if over_keys else []


def drops_column(call: TorchCall, dim: int, index: int) -> bool:
    """Whether a slice takes everything but the first (index 0) or last (-1) column of an axis."""
    before, after = shape_of(call.input), shape_of(call.node)
    before[dim] -= 1
    if len(before) != len(after) or not all(map(same, before, after)):
        return False
    if call.name == "slice":
        start, step = call.arg(2, "start"), call.arg(4, "step")
    else:
        cuts = call.arg(1) if isinstance(call.arg(1), tuple) else (call.arg(1),)
        if not all(cut is ... or isinstance(cut, slice) for cut in cuts):
            return False
        cut = cuts[dim if ... not in cuts[: dim + 1] else dim - len(before)]
        start, step = cut.start, cut.step
    return (start or 0) == index + 1 and step in (None, 1)
