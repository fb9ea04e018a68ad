"""Tracks what each axis of a tensor means, through any views.

An axis is a list of atoms, slowest first: heads folded into the batch are `[batch, heads]`, and an
axis of size 1 is `[]`. Atoms are told apart by identity, never by size. When a view cuts through an
atom, it splits for every tensor that holds it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from attnfuse_inductor.calls import Size, TorchCall, is_tensor, same, same_numel, shape_of, value_of
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.torch_private import FloorDiv


@dataclass(eq=False)
class Atom:
    size: sympy.Expr
    parts: list["Atom"] = field(default_factory=list)


Axis = Sequence[Atom]
Axes = Sequence[Axis]


class Operand(NamedTuple):
    """A tensor, and the meaning of its axes."""

    node: Node
    axes: Axes


def expression(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def new_axis(size: Size) -> Axis:
    return [] if same(size, 1) else [Atom(expression(size))]


def leaves(axis: Iterable[Atom]) -> list[Atom]:
    return [leaf for atom in axis for leaf in (leaves(atom.parts) if atom.parts else [atom])]


def flat(axes: Axes) -> list[Atom]:
    return [leaf for axis in axes for leaf in leaves(axis)]


def extent(axis: Axis) -> sympy.Expr:
    return math.prod((atom.size for atom in axis), start=sympy.Integer(1))


def size_of(axis: Axis, beside: Node) -> Size:
    """The axis's extent as one of torch's sizes, in the trace that the node is part of."""
    size = extent(axis)
    if size.is_Integer:
        return int(size)
    shapes = value_of(beside).fake_mode.shape_env
    return shapes.create_symintnode(size, hint=None)


def regroup(axes: Axes, shape: Sequence[Size]) -> Axes:
    """The axes after a reshape."""
    atoms, grouped = flat(axes)[::-1], []
    for size in shape:
        axis, missing = [], expression(size)
        while missing != 1:
            if not atoms:
                raise Refusal("a reshape has sizes that can't be related to its input's")
            atom = atoms.pop()
            if (rest := _quotient(missing, atom.size)) is not None:
                axis.append(atom)
                missing = rest
            elif (minor := _quotient(atom.size, missing)) is not None:
                atom.parts = [Atom(missing), Atom(minor)]
                atoms += atom.parts[::-1]
            else:
                raise Refusal("a reshape mixes parts of different axes")
        grouped.append(axis)
    return grouped


def _quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
    """a / b, if that is sure to be a whole number."""
    ratio = a / b if (a / b).is_integer or (a / b).is_number else sympy.cancel(a / b)
    return ratio if ratio.is_integer else None


def broadcast(node: Node, axes: Axes) -> Operand:
    """A tensor that is broadcast against one with these axes."""
    shape = shape_of(node)
    trailing = axes[len(axes) - len(shape) :]
    return Operand(node, [[] if same(n, 1) else x for n, x in zip(shape, trailing, strict=True)])


def is_view(call: TorchCall) -> bool:
    """Whether the call only rearranges its input's elements, or casts them."""
    if not is_tensor(call.node) or not is_tensor(call.input):
        return False
    if call.name in ("getitem", "expand", "slice", "select") and not same_numel(
        call.node, call.input
    ):
        return False
    if call.name == "getitem":
        index = call.arg(1) if isinstance(call.arg(1), tuple) else (call.arg(1),)
        return all(x is None or x is ... or type(x) in (int, slice) for x in index)
    if call.name == "reshape":  # `view` can also reinterpret the bits.
        return bool(value_of(call.node).dtype == value_of(call.input).dtype)
    kinds = ("cast", "clone", "expand", "slice", "select")
    return call.name in kinds or _permutation(call) is not None


def after_view(call: TorchCall, axes: Axes) -> Axes:
    """The axes of a view, from those of its input."""
    if order := _permutation(call):
        return [axes[source] for source in order]
    return axes if call.name in ("cast", "clone") else regroup(axes, shape_of(call.node))


def before_view(call: TorchCall, axes: Axes) -> Axes:
    """The axes of a view's input, from its own."""
    if order := _permutation(call):
        return [axes[order.index(source)] for source in range(len(order))]
    return axes if call.name in ("cast", "clone") else regroup(axes, shape_of(call.input))


def is_repeat(call: TorchCall) -> bool:
    """Whether the call only lays copies of each element side by side."""
    if not is_tensor(call.node) or not is_tensor(call.input) or is_view(call):
        return False
    if call.name == "repeat_interleave":
        return not is_tensor(call.arg(1, "repeats")) and isinstance(call.arg(2, "dim"), int)
    sizes = zip(shape_of(call.input)[::-1], shape_of(call.node)[::-1], strict=False)
    return call.name in ("expand", "repeat") and all(same(a, 1) or same(a, b) for a, b in sizes)


def before_repeat(call: TorchCall, axes: Axes) -> Axes:
    """The axes of a repeat's input. The atoms that count the copies are gone."""
    if call.name != "repeat_interleave":
        return broadcast(call.input, axes).axes
    dim, before = call.arg(2, "dim"), list(axes)
    before[dim] = slowest_part(axes[dim], shape_of(call.input)[dim])
    return before


def slowest_part(axis: Axis, size: Size) -> Axis:
    """The leading atoms of an axis, for a size that is known to divide it."""
    atoms, major = leaves(axis), expression(size)
    if len(atoms) == 1 and _quotient(atoms[0].size, major) is None:
        atoms[0].parts = [Atom(major), Atom(FloorDiv(atoms[0].size, major))]
    return regroup([axis], [size])[0]


def _permutation(call: TorchCall) -> list[int] | None:
    """For each axis of the result, the input's axis that it was."""
    rank = len(shape_of(call.node))
    order = list(range(rank))
    if call.name in ("t", "T"):
        return order[::-1]
    if call.name == "permute":
        dims = call.arg(1, "dims")
        dims = dims if isinstance(dims, Sequence) else call.node.args[1:]
    elif call.name == "mT":
        dims = [-2, -1]
    elif call.name in ("transpose", "movedim"):
        dims = [call.arg(1, "dim0", "axis0", "source"), call.arg(2, "dim1", "axis1", "destination")]
    else:
        return None
    if rank == 0 or not all(isinstance(dim, int) for dim in dims):
        return None
    dims = [dim % rank for dim in dims]
    if call.name == "permute":
        return dims
    first, second = dims
    if call.name == "movedim":
        order.insert(second, order.pop(first))
    else:
        order[first], order[second] = second, first
    return order
