"""The records that a call reaches the kernels in.

Triton compiles a kernel for the types in a record, so a feature whose field is None costs nothing.
It also compiles anew for each integer that is 1 or a multiple of 16, and inside a record that can't
be turned off. Two conventions keep lengths out of it:

- Strides between rows are in bytes. Triton then learns just what it needs to vectorise, that rows
  start on 16 bytes, and that does not depend on how many rows there are.
- A count that changes from call to call is `sealed`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


def sealed(count: int) -> int:
    """Hides a count from Triton's specialisation: as a multiple of 16, each compiles alike."""
    return 16 * count


@triton.jit
def unsealed(count: tl.tensor) -> tl.tensor:
    return count >> 4


class Variant(NamedTuple):
    """The compile-time constants that the types of a `KernelInputs` do not already give."""

    head_dim: int
    v_head_dim: int
    group: int
    top_left: bool
    page_size: int | None
    reset_after: int | None
    # Whether logits leave out `Scoring.gain`, for the exponent to multiply in at no cost.
    folded: bool


class Tokens(NamedTuple):
    """A [B, H, S, D] tensor. Packed tokens have a batch of one, and a pool a batch of pages."""

    data: tl.tensor
    batch_bytes: int
    head_bytes: int
    token_bytes: int
    step: int  # along D, in elements


class Term(NamedTuple):
    """A tensor that broadcasts to [B, Hq, Sq, Skv]."""

    data: tl.tensor
    batch_bytes: int
    head_bytes: int
    query_bytes: int
    step: int  # along Skv, in elements
    row_bytes: int  # Skv times the size of an element
    # False for a broadcast axis. Triton 3.6 can't test an optional record that holds None.
    has_queries: tl.constexpr
    has_keys: tl.constexpr


class SideLayout(NamedTuple):
    """Where the sequences of queries, or of keys, lie."""

    longest: int  # sealed
    tokens: int  # sealed: the extent of the token axis
    lens: tl.tensor | None
    offsets: tl.tensor | None


class PageTable(NamedTuple):
    table: tl.tensor
    width: int  # sealed: the length of a row of the table
    pool: int  # sealed: how many pages there are


class Lists(NamedTuple):
    """What a sparse mask holds for each token of one side. Its strides are sealed, in elements."""

    data: tl.tensor
    batch: int
    head: int
    token: int
    field: int


class Sparse(NamedTuple):
    queries: Lists
    keys: Lists
    runs: tl.tensor
    count: int  # sealed: how many runs there are


class Scoring(NamedTuple):
    """A score is `gain * tanh(cap_gain * q·k)`, or `gain * q·k` without a cap."""

    scale: float
    gain: float
    cap_gain: float | None


class Dropout(NamedTuple):
    seed: tl.tensor
    threshold: int
    gain: float


class KernelInputs(NamedTuple):
    """The inputs of every kernel, forward and backward."""

    q: Tokens
    k: Tokens
    v: Tokens
    k_scales: Tokens | None  # of 8-bit rows
    v_scales: Tokens | None
    k_center: Tokens | None  # one row for each sequence and head
    heads: int
    queries: SideLayout
    keys: SideLayout
    kv_starts: tl.tensor | None
    pages: PageTable | None
    left: int | None
    right: int | None
    scoring: Scoring
    biases: tuple[Term, ...]
    mask: Term | None
    sparse: Sparse | None
    alibi: Term | None
    sinks: Term | None
    dropout: Dropout | None
    # Triton 3.6 forgets the constants of nested records that come after a record's own last one.
    last: None = None


class Partials(NamedTuple):
    """The softmax of each query over each split of its keys, in float32."""

    sums: tl.tensor  # [queries, splits, v's head dim], not yet normalised
    softmaxes: tl.tensor  # [queries, splits, 2]: the peak and the total
    splits: int  # sealed


class Statistics(NamedTuple):
    """What backward knows of each query, in float32 and shaped like `lse`."""

    shift: tl.tensor  # see `softmax.probabilities`
    correction: tl.tensor | None  # likewise
    delta: tl.tensor  # out · grad_out - grad_lse, as in grad_logit = p * (grad_p - delta)
