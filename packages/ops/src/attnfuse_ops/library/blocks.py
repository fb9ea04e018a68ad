"""Cuts a call into blocks of queries, each small enough for the definition to hold its scores."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, as_bhsd, lse_dtype
from attnfuse_core.call import RESULTS, TENSORS, argument_of
from attnfuse_core.dropout import KEYS_PER_DRAW
from attnfuse_core.layout import axes_of
from attnfuse_core.runs import covered, excerpt
from attnfuse_core.sequences import Indices

# Autograd keeps about ten tensors of this many scores. A CPU wants them in its caches, and any
# other device wants few launches.
_CPU_SCORES, _DEVICE_SCORES = 2**19, 2**22
# Each block also goes over its keys and values, which fewer queries than this would not repay.
_LEAST_QUERIES = 128
# Where queries see different keys, a taller block would add many hidden scores.
_MOST_SKIPPING_QUERIES = 256


class _Run(NamedTuple):
    """Adjacent sequences of equal lengths. Only packed ones have starts, and those come singly."""

    batch: range
    q_len: int
    kv_len: int
    q_start: int = 0
    kv_start: int = 0


class Block(NamedTuple):
    """Some real queries, and all the keys that they may see."""

    whole: Problem
    run: _Run
    batch: range
    heads: range
    queries: range
    keys: Tensor  # rising, with gaps where a sparse mask hides keys from all of these queries
    span: range  # from the first of the keys to the last

    @property
    def kv_heads(self) -> range:
        group = self.whole.group
        return range(self.heads.start // group, (self.heads.stop - 1) // group + 1)

    def part(self, name: str, x: Tensor) -> Tensor:
        """This block's part of a tensor that is shaped like the argument or result of that name."""
        x, key_dim = self._spanned(name, x)
        return x if key_dim is None else x.index_select(key_dim, self.keys - self.span.start)

    def add(self, name: str, total: Tensor, part: Tensor) -> None:
        """Adds to `total` in the places that `part` reads."""
        total, key_dim = self._spanned(name, total)
        if key_dim is None:
            total.add_(part)
        else:
            total.index_add_(key_dim, self.keys - self.span.start, part)

    def _spanned(self, name: str, x: Tensor) -> tuple[Tensor, int | None]:
        """A view with the whole `span`, and its axis of keys if some of those are not wanted."""
        field, layout = argument_of(name), self.whole.layout
        spelling = RESULTS[field] if field in RESULTS else TENSORS[field].axes
        q_start = self.run.q_start if spelling == "Q" or field in RESULTS else 0
        kv_start = self.run.kv_start if spelling == "K" else 0
        parts = {
            "b": (self.batch, 0),
            "h": (self.kv_heads if spelling == "K" else self.heads, 0),
            "q": (self.queries, q_start),
            "k": (self.span, kv_start),
        }
        axes = axes_of(field, layout, self.whole.page_size is not None)
        broadcasts = field in TENSORS and TENSORS[field].broadcasts
        key_dim = None
        for dim in range(-min(x.dim(), len(axes)), 0):
            if axes[dim] in parts and not (broadcasts and x.shape[dim] == 1):
                part, start = parts[axes[dim]]
                x = x.narrow(dim, start + part.start, len(part))
                if axes[dim] == "k" and len(self.keys) < len(self.span):
                    key_dim = -2 if spelling == "K" else dim
        return as_bhsd(x, layout) if spelling in ("Q", "K") and "p" not in axes else x, key_dim

    def problem(self) -> Problem:
        """The block as a call on its `part`s, in the dtype that sums are kept in."""
        return self.whole._replace(
            dtype=lse_dtype(self.whole.dtype),
            layout="bhsd",
            batch=len(self.batch),
            q_heads=len(self.heads),
            kv_heads=len(self.kv_heads),
            q_len=self.run.q_len,
            kv_len=self.run.kv_len,
        )

    def tensors(self, whole: Tensors) -> Tensors:
        """The `part`s. A block holds no padding, so it needs no lengths or offsets."""
        named = whole._replace(q_lens=None, kv_lens=None, cu_seqlens_q=None, cu_seqlens_kv=None)
        parts = named.replaced({name: self.part(name, x) for name, x in named.named().items()})
        if parts.sparse_queries is None or parts.sparse_runs is None:
            return parts
        queries, runs = excerpt(parts.sparse_queries, parts.sparse_runs)
        return parts._replace(sparse_queries=queries, sparse_runs=runs)

    def indices(self) -> Indices:
        rows, device = (self.batch, self.heads, self.queries), self.whole.device
        batch, heads, queries = (torch.arange(x.start, x.stop, device=device) for x in rows)
        return Indices(batch, heads, queries, self.keys)


def blocks_of(problem: Problem, tensors: Tensors) -> Iterator[Block]:
    """Every real query is in exactly one. On a GPU, reading the lengths waits for the device."""
    budget = _CPU_SCORES if problem.device.type == "cpu" else _DEVICE_SCORES
    skips_keys = any(x is not None for x in (problem.left, problem.right, tensors.sparse_runs))
    # Whether every sequence and head sees the same keys.
    is_shared = tensors.sparse_queries is None or tensors.sparse_queries.shape[:2] == (1, 1)
    for run in _runs(problem, tensors):
        rows = max(budget // max(run.kv_len, 1), _LEAST_QUERIES)
        if skips_keys:
            rows = min(rows, _MOST_SKIPPING_QUERIES)
        for queries in _pieces(range(run.q_len), rows):
            wide = _block(problem, tensors, run, run.batch, range(problem.q_heads), queries)
            planes = max(budget // max(len(queries) * len(wide.keys), 1), 1)
            batches = _pieces(run.batch, max(planes // max(problem.q_heads, 1), 1))
            for batch, heads in itertools.product(batches, _heads(problem, planes)):
                if is_shared:
                    yield wide._replace(batch=batch, heads=heads)
                else:
                    yield _block(problem, tensors, run, batch, heads, queries)


def _runs(problem: Problem, tensors: Tensors) -> Iterator[_Run]:
    def lengths(lens: Tensor | None, offsets: Tensor | None, longest: int) -> list[int]:
        known = offsets.diff() if lens is None and offsets is not None else lens
        return [longest] * problem.batch if known is None else known.tolist()

    def starts(offsets: Tensor | None) -> list[int]:
        return [0] * problem.batch if offsets is None else offsets[:-1].tolist()

    sequences = zip(
        lengths(tensors.q_lens, tensors.cu_seqlens_q, problem.q_len),
        lengths(tensors.kv_lens, tensors.cu_seqlens_kv, problem.kv_len),
        starts(tensors.cu_seqlens_q),
        starts(tensors.cu_seqlens_kv),
        strict=True,
    )
    first = 0
    for extents, equals in itertools.groupby(sequences):
        count = len(list(equals))
        yield _Run(range(first, first + count), *extents)
        first += count


def _block(
    problem: Problem, tensors: Tensors, run: _Run, batch: range, heads: range, queries: range
) -> Block:
    """These rows with the keys that they see, in whole draws of dropout."""
    offset = run.kv_len - run.q_len if problem.align == "bottom_right" else 0
    first = 0 if problem.left is None else queries.start + offset - problem.left
    end = run.kv_len if problem.right is None else queries.stop + offset + problem.right
    end = min(max(end, 0), run.kv_len)
    first = min(max(first, 0), end)
    span = range(first - first % KEYS_PER_DRAW, end)
    block = Block(problem, run, batch, heads, queries, tensors.q.new_empty(0), range(0))
    if tensors.sparse_queries is None or tensors.sparse_runs is None:
        keys = torch.arange(span.start, span.stop, device=problem.device)
    else:
        _, runs = excerpt(block.part("sparse_queries", tensors.sparse_queries), tensors.sparse_runs)
        keys = covered(runs, span, KEYS_PER_DRAW)
        span = range(int(keys[0]), int(keys[-1]) + 1) if len(keys) else range(0)
    return block._replace(keys=keys, span=span)


def _heads(problem: Problem, most: int) -> list[range]:
    """Whole groups of query heads if one fits, or else parts of each group."""
    heads, group = range(problem.q_heads), max(problem.group, 1)
    if most >= group:
        return _pieces(heads, most - most % group)
    return [part for whole in _pieces(heads, group) for part in _pieces(whole, most)]


def _pieces(whole: range, size: int) -> list[range]:
    return [whole[first : first + size] for first in range(0, len(whole), size)]
