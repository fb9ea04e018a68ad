"""Each kernel's grid and arguments, for any tile. These are the `TiledPlanner`s of the passes."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.runs import ceil_div
from attnfuse_triton.arguments import descriptor, kernel_inputs, tokens, variant_of
from attnfuse_triton.direct import Launch
from attnfuse_triton.kernels import backward, forward, statistics, terms
from attnfuse_triton.kernels.records import Partials, Statistics, sealed
from attnfuse_triton.launch import options
from attnfuse_triton.tiles import Tile, is_decode

MAX_SPLITS = 128
_MERGED_COLUMNS = 32


def attend(
    problem: Problem,
    tile: Tile,
    tensors: Tensors,
    out: Tensor,
    lse: Tensor,
    sums: Tensor | None = None,
    softmaxes: Tensor | None = None,
) -> list[Launch]:
    """Given the buffers of `Partials`, it cuts the keys into splits, and then merges those."""
    splits = 1 if sums is None else sums.shape[1]
    partials = None if sums is None else Partials(sums, softmaxes, sealed(splits))
    common = (kernel_inputs(problem, tensors), tokens(out, problem.layout), lse, partials)
    variant, pack = variant_of(problem), heads_per_tile(problem, tensors)
    packs = problem.batch * problem.q_heads // pack
    grid = (packs * ceil_div(problem.q_len * pack, tile.owned), splits)
    arguments = (*common, *_kv_descriptors(problem, tensors, tile), variant, pack)
    launches = [_walk(forward.attend, grid, arguments, problem, tile)]
    if partials is not None:
        queries = problem.batch * problem.q_heads * problem.q_len
        grid = (queries, ceil_div(problem.v_head_dim, _MERGED_COLUMNS) or 1)
        arguments = (*common, variant, MAX_SPLITS, _MERGED_COLUMNS)
        launches.append(Launch(forward.merge_splits, grid, arguments, options(problem, warps=4)))
    return launches


def heads_per_tile(problem: Problem, tensors: Tensors) -> int:
    return _heads_per_walk(problem, tensors) if is_decode(problem) else 1


def _heads_per_walk(problem: Problem, tensors: Tensors) -> int:
    """The heads of a group visit the same tiles, unless a sparse mask tells them apart."""
    lists = tensors.sparse_queries
    return 1 if lists is not None and lists.shape[1] > 1 else max(problem.group, 1)


# Each plan of backward takes `grad_out` and the three buffers of `Statistics`, and then its own.
def _backward(problem: Problem, tensors: Tensors, buffers: tuple[Any, ...]) -> tuple[Any, ...]:
    grad_out = tokens(buffers[0], problem.layout)
    return kernel_inputs(problem, tensors), grad_out, Statistics(*buffers[1:4])


def prepare(problem: Problem, tile: Tile, tensors: Tensors, *buffers: Any) -> list[Launch]:
    out, lse, grad_lse, grad_sinks = buffers[4:]
    own = (tokens(out, problem.layout), lse, grad_lse, grad_sinks, variant_of(problem))
    arguments = (*_backward(problem, tensors, buffers), *own, tile.owned, tile.step)
    grid = _query_tiles(problem, tile)
    return [Launch(statistics.prepare, grid, arguments, options(problem, tile.warps))]


def grad_queries(problem: Problem, tile: Tile, tensors: Tensors, *buffers: Any) -> list[Launch]:
    (grad_q,) = buffers[4:]
    own = (tokens(grad_q, problem.layout), *_kv_descriptors(problem, tensors, tile))
    arguments = (*_backward(problem, tensors, buffers), *own, variant_of(problem))
    return [_walk(backward.grad_queries, _query_tiles(problem, tile), arguments, problem, tile)]


def grad_keys(problem: Problem, tile: Tile, tensors: Tensors, *buffers: Any) -> list[Launch]:
    """Its own buffers are the gradients of k and v. Either may be None."""
    layout, grad_out = problem.layout, buffers[0]
    own = [None if x is None else tokens(x, layout) for x in buffers[4:]]
    descriptors = [descriptor(x, layout, tile) for x in (tensors.q, grad_out)]
    constants = variant_of(problem), _heads_per_walk(problem, tensors)
    arguments = (*_backward(problem, tensors, buffers), *own, *descriptors, *constants)
    grid = (problem.batch * problem.kv_heads * ceil_div(problem.kv_len, tile.owned),)
    return [_walk(backward.grad_keys, grid, arguments, problem, tile)]


@dataclass(frozen=True)
class GradTerm:
    """The plan for bias number `bias`, or for the slopes. Its own buffer holds the shares."""

    bias: int | None
    shape: tuple[int, ...]  # as a `ScoreTerm` has it

    def extents(self, problem: Problem, tile: Tile) -> tuple[list[int], list[int]]:
        """Of the grid of tiles: along the axes that the term has, and those that it broadcasts."""
        tiles = ceil_div(problem.q_len, tile.owned), ceil_div(problem.kv_len, tile.step)
        axes = list(zip(self.shape, (problem.batch, problem.q_heads, *tiles), strict=True))
        owned = [1 if size == 1 else extent for size, extent in axes]
        return owned, [extent if size == 1 else 1 for size, extent in axes]

    def __call__(
        self, problem: Problem, tile: Tile, tensors: Tensors, *buffers: Any
    ) -> list[Launch]:
        (shares,), (owned, summed) = buffers[4:], self.extents(problem, tile)
        own = (shares, tuple(map(sealed, owned)), tuple(map(sealed, summed)), variant_of(problem))
        constants = (self.bias, self.shape[2] != 1, self.shape[3] != 1, tile.owned, tile.step)
        arguments = (*_backward(problem, tensors, buffers), *own, *constants)
        grid = (math.prod(owned), shares.shape[0])
        return [Launch(terms.grad_term, grid, arguments, options(problem, tile.warps))]


def _walk(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], problem: Problem, tile: Tile
) -> Launch:
    """A launch of one of the kernels that the tiles are chosen for."""
    chosen = options(problem, tile.warps, tile.stages, tile.registers)
    return Launch(kernel, grid, (*arguments, tile.owned, tile.step), chosen)


def _query_tiles(problem: Problem, tile: Tile) -> tuple[int]:
    return (problem.batch * problem.q_heads * ceil_div(problem.q_len, tile.owned),)


def _kv_descriptors(problem: Problem, tensors: Tensors, tile: Tile) -> list[object]:
    if problem.page_size is not None or problem.kv_dtype is not None:
        return [None, None]
    return [descriptor(x, problem.layout, tile) for x in (tensors.k, tensors.v)]
