"""Maps a problem to a `GraphSpec`. Many problems share one, and so share a compiled plan."""

import functools
import threading
from typing import NamedTuple

import torch

from attnfuse_core import Gpu, Problem, ScoreTerm
from attnfuse_cudnn.faults import Engines, barred_engines
from attnfuse_cudnn.terms import band, copies_keys, reads_pages

TILE = 128

# The first few lengths that a model uses get exact plans, which need no copies. After this many we
# take its lengths to vary, and pad new ones up to a bucket.
EXACT_LENGTHS = 4


class GraphSpec(NamedTuple):
    """Everything that a graph depends on, except strides. Its sizes may exceed the problem's."""

    device: torch.device
    gpu: Gpu
    dtype: torch.dtype
    layout: str
    kv_layout: str
    batch: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    v_head_dim: int
    scale: float
    left: int | None
    right: int | None
    bottom_right: bool
    softcap: float | None
    dropout: float
    bias: ScoreTerm | None
    alibi: bool
    # Whether the graph reads each sequence's lengths, and whether those can differ.
    lengths: bool
    uneven: bool
    training: bool
    bias_gradient: bool
    deterministic: bool
    fp8: bool
    page_size: int | None  # if cuDNN itself follows a page table
    # Engines that get its forward graph wrong, each with the reason.
    barred: tuple[tuple[Engines, str], ...] = ()


class Recipe(NamedTuple):
    """A problem's spec, and the copies and fix-ups that it needs around cuDNN's kernels."""

    spec: GraphSpec
    # Inputs are copied if they must grow to the spec's size, or may hold NaN in their padding.
    stage_queries: bool
    stage_keys: bool
    # Whether a query may see no key, or no query see a key. cuDNN leaves such rows unwritten or
    # NaN.
    idle_queries: bool
    idle_keys: bool


def bucket(length: int) -> int:
    """Rounds up to 128, 256, 384, 512, 768, 1024, 1536... One query stays one: that is decode."""
    step = max(TILE, 1 << max((length - 1).bit_length() - 2, 0))
    return length if length == 1 else _round_up(length, step)


@functools.lru_cache(maxsize=1024)
def recipe_for(problem: Problem) -> Recipe:
    """A problem must always get the same spec, since the dropout mask depends on its sizes."""
    spec = _with_lengths(_without_lengths(problem), problem)._replace(
        barred=barred_engines(problem)
    )
    padded_queries = spec.layout != "thd" and spec.q_len != problem.q_len
    padded_keys = spec.kv_layout != "thd" and spec.kv_len != problem.kv_len
    offset = problem.kv_len - problem.q_len if problem.align == "bottom_right" else 0
    return Recipe(
        spec,
        stage_queries=padded_queries or problem.has_q_lens,
        stage_keys=padded_keys or copies_keys(problem),
        idle_queries=spec.uneven
        or bool(problem.biases)
        or _misses(problem.q_len, problem.kv_len, offset, problem.left, problem.right),
        idle_keys=spec.uneven
        or _misses(problem.kv_len, problem.q_len, -offset, problem.right, problem.left),
    )


def _misses(rows: int, columns: int, offset: int, before: int | None, after: int | None) -> bool:
    """Whether the band misses the first or the last row altogether."""
    first = after is not None and offset + after < 0
    return first or (before is not None and rows - 1 + offset - before >= columns)


def _without_lengths(problem: Problem) -> GraphSpec:
    """What stays the same while a model's lengths change."""
    assert problem.gpu is not None
    right, bottom_right = band(problem)
    packed = problem.layout == "thd"
    gathers = problem.page_size is not None and not reads_pages(problem)
    kv_layout = "bshd" if packed and gathers else problem.layout
    bias = None
    for shape, dtype in problem.biases:
        bias = ScoreTerm((*shape[:2], min(shape[2], 2), min(shape[3], 2)), dtype)
    return GraphSpec(
        device=problem.device,
        gpu=problem.gpu,
        dtype=problem.dtype,
        layout=problem.layout,
        kv_layout="bhsd" if reads_pages(problem) else kv_layout,
        # A packed batch is padded with empty sequences, which needs no copy.
        batch=1 << (problem.batch - 1).bit_length() if packed and not gathers else problem.batch,
        q_heads=problem.q_heads,
        kv_heads=problem.kv_heads,
        q_len=0,
        kv_len=0,
        head_dim=problem.head_dim,
        v_head_dim=problem.v_head_dim,
        scale=problem.scale,
        left=problem.left,
        right=right,
        bottom_right=bottom_right,
        softcap=problem.softcap,
        dropout=problem.dropout,
        bias=bias,
        alibi=problem.has_alibi,
        lengths=False,
        uneven=problem.uneven,
        # Checkpointing may run the call again with gradients, and that must draw the same mask.
        training=problem.training or problem.dropout > 0,
        bias_gradient="bias0" in problem.gradients,
        deterministic=problem.deterministic and problem.training,
        fp8=problem.fp8,
        page_size=problem.page_size if reads_pages(problem) else None,
    )


def _with_lengths(family: GraphSpec, problem: Problem) -> GraphSpec:
    q_len = _planned_length(family, "q", family.layout, problem.q_len)
    kv_len = problem.kv_len  # The capacity of a cache that is read in place is fixed.
    if copies_keys(problem) or not problem.has_kv_lens:
        kv_len = _planned_length(family, "kv", family.kv_layout, kv_len)
    bias = family.bias
    if bias is not None:
        kv_len = _round_up(kv_len, 8)  # So that each row of the bias is aligned.
        batch, heads, rows, columns = bias.shape
        shape = (batch, heads, q_len if rows > 1 else 1, kv_len if columns > 1 else 1)
        bias = bias._replace(shape=shape)
    lengths = (
        family.uneven
        or (q_len, kv_len) != (problem.q_len, problem.kv_len)
        # cuDNN takes these bands only along with lengths.
        or (q_len > kv_len and (family.bottom_right or family.left is not None))
        # Without lengths, backward scores a partial tile's spare keys 0 instead of hiding them,
        # and gives NaN where lse is below -88.
        or (family.training and kv_len % TILE != 0)
    )
    return family._replace(q_len=q_len, kv_len=kv_len, bias=bias, lengths=lengths)


# This is never emptied, but it gains an entry only when a plan is built, which takes far longer.
_exact_lengths: dict[tuple[GraphSpec, str], set[int]] = {}
_lock = threading.Lock()


def _planned_length(family: GraphSpec, side: str, layout: str, length: int) -> int:
    if layout == "thd" or length == bucket(length):
        return bucket(length)
    key = family._replace(training=False, bias_gradient=False, deterministic=False), side
    with _lock:
        exact = _exact_lengths.setdefault(key, set())
        if len(exact) < EXACT_LENGTHS:
            exact.add(length)
        return length if length in exact else bucket(length)


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step
