"""One matched attention: what the matcher proves, and all that the emitter needs to know."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from attnfuse_inductor.axes import Atom, Axes, Axis, Operand, flat, leaves, size_of
from attnfuse_inductor.calls import Size

# A bias this negative absorbs any realistic logit in float32, so it acts as a mask.
ABSORBING = -1e30


class Factor(NamedTuple):
    """A multiplier that is only known at run time: a symbolic number, or a tensor."""

    operand: Operand
    divides: bool


class Bias(NamedTuple):
    """scores += weight * factors * operand"""

    operand: Operand
    weight: float = 1.0
    rounded_to: torch.dtype | None = None
    factors: tuple[Factor, ...] = ()


class Fill(NamedTuple):
    """scores = where(condition == keep, scores, weight * value)"""

    condition: Operand
    keep: bool
    value: Operand | float
    weight: float = 1.0


class Floor(NamedTuple):
    """scores = maximum(scores, weight * value), for a value that only a bias could get below."""

    value: float
    weight: float = 1.0


Term = Bias | Fill | Floor


class Groups(NamedTuple):
    """The scores' atoms, grouped into the op's axes. Each atom is in one group, or is a key."""

    batch: list[Atom]
    kv_heads: list[Atom]
    group: list[Atom]
    queries: list[Atom]


@dataclass
class Match:
    """`softmax(terms(cap(scale * q @ k))) @ v`, over tensors with any arrangement of axes."""

    q: Operand
    k: Operand
    v: Operand
    result: Operand
    dtype: torch.dtype  # that the products are computed in

    scores: Axes
    query_axis: Axis  # The queries are in here, perhaps with heads folded in.
    keys: Axis
    head_dim: Axis
    v_head_dim: Axis

    scale: float | None = None
    q_factors: list[Factor] = field(default_factory=list)
    softcap: float | None = None
    terms: list[Term] = field(default_factory=list)
    top_left_causal: bool = False
    sinks: Operand | None = None
    dropout: float = 0.0
    result_scale: float = 1.0
    result_factors: list[Factor] = field(default_factory=list)

    # The nodes that the op replaces. It goes where `anchor`, the second product, stands.
    nodes: list[Node] = field(default_factory=list)
    anchor: Node = field(init=False)

    def __post_init__(self) -> None:
        self.anchor = self.result.node

    def operands(self) -> list[Operand]:
        """Every value that the op reads."""
        parts = [x for step in (*self.terms, *self.q_factors, *self.result_factors) for x in step]
        return [x for x in (self.q, self.k, self.v, self.sinks, *parts) if isinstance(x, Operand)]

    def groups(self) -> Groups:
        """Splits the atoms. Any split with k and v constant over `group` and `queries` is right.

        This one follows the shape of the scores, so that masks and biases broadcast without a copy.
        """
        in_kv = {*flat(self.k.axes), *flat(self.v.axes)}
        rows = [atom for atom in flat(self.scores) if atom not in leaves(self.keys)]
        queries = self._last_axis_of([x for x in leaves(self.query_axis) if x not in in_kv])
        has_batch_axis = len(self.scores) >= 4
        batch = leaves(self.scores[0]) if has_batch_axis else []
        heads = [atom for atom in rows if atom not in queries and atom not in batch]
        shared = [atom for atom in heads if atom in in_kv]
        kv_heads = self._last_axis_of(shared) if has_batch_axis else shared[-1:]
        if not has_batch_axis and len(shared) == 1 and not shared[0].size.is_Integer:
            kv_heads = []  # A lone axis whose size varies is the batch, under one head.
        group = [atom for atom in heads if atom not in in_kv]
        taken = {*queries, *kv_heads, *group}
        return Groups([atom for atom in rows if atom not in taken], kv_heads, group, queries)

    def shapes(self) -> list[list[Size]]:
        """The shapes of q, k and v, as [batch, heads, tokens, head dim]."""
        batch, kv_heads, group, queries = self.groups()
        tensors: list[Axes] = [
            [batch, kv_heads + group, queries, self.head_dim],
            [batch, kv_heads, self.keys, self.head_dim],
            [batch, kv_heads, self.keys, self.v_head_dim],
        ]
        return [[size_of(axis, self.anchor) for axis in axes] for axes in tensors]

    def _last_axis_of(self, atoms: list[Atom]) -> list[Atom]:
        """Those of the atoms that share an axis of the scores with the last of them."""
        axes = [leaves(axis) for axis in self.scores if atoms and atoms[-1] in leaves(axis)]
        return [atom for axis in axes for atom in axis if atom in atoms]
