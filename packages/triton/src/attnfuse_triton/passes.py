"""Forward and backward on the host: their buffers, and which kernels fill them in what order."""

import math

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, ScoreTerm, Tensors, empty_outputs
from attnfuse_triton.arguments import descriptor, kernel_inputs, tokens, variant_of
from attnfuse_triton.kernels.backward import grad_keys, grad_queries
from attnfuse_triton.kernels.forward import attend, merge_splits
from attnfuse_triton.kernels.records import Partials, Statistics, sealed
from attnfuse_triton.kernels.statistics import prepare
from attnfuse_triton.kernels.terms import grad_term
from attnfuse_triton.launch import Launch, Runner, multiprocessors
from attnfuse_triton.tiles import Tile, is_decode, keys_share_a_pass

# How many programs a multiprocessor should have, where work can be split at will.
_OCCUPANCY = 2
_MAX_SPLITS = 128
_FEWEST_KEYS_A_SPLIT = 256
_MERGED_COLUMNS = 32


def forward(problem: Problem, tensors: Tensors, run: Runner) -> Outputs:
    if not is_decode(problem) and problem.page_size is None:
        tensors = _with_dense_rows(tensors)
    out, lse = outputs = empty_outputs(tensors, problem.layout)
    if _has_padding(problem.has_q_lens, problem):
        out.zero_()
        lse.fill_(-torch.inf)
    call, variant = kernel_inputs(problem, tensors), variant_of(problem)
    pack = max(problem.group, 1) if is_decode(problem) else 1
    packs = problem.batch * problem.q_heads // pack
    partials = None
    if splits := _splits(problem, packs):
        sums = lse.new_empty(lse.numel(), splits, problem.v_head_dim)
        peaks, totals = (lse.new_empty(lse.numel(), splits) for _ in range(2))
        partials = Partials(sums, peaks, totals, sealed(splits))
    common = (call, tokens(out, problem.layout), lse, partials)

    def plan_attend(tile: Tile) -> Launch:
        grid = (packs * _ceil_div(problem.q_len * pack, tile.owned), splits or 1)
        descriptors = _kv_descriptors(problem, tensors, tile)
        arguments = (*common, *descriptors, variant, pack, tile.owned, tile.step)
        return Launch(attend, grid, arguments, tile.warps, tile.stages)

    def plan_merge(tile: Tile) -> Launch:
        queries = problem.batch * problem.q_heads * problem.q_len
        grid = (queries, _ceil_div(problem.v_head_dim, _MERGED_COLUMNS) or 1)
        return Launch(merge_splits, grid, (*common, variant, _MAX_SPLITS, _MERGED_COLUMNS), 4, 1)

    run(problem, "decode" if is_decode(problem) else "prefill", plan_attend)
    if splits:
        run(problem, "decode", plan_merge)
    return outputs


def backward(
    problem: Problem,
    tensors: Tensors,
    outputs: Outputs,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    run: Runner,
) -> Gradients:
    step = _Backward(problem, _with_dense_rows(tensors), _dense_rows(grad_out), run)
    return step.gradients(outputs, grad_lse)


class _Backward:
    def __init__(self, problem: Problem, tensors: Tensors, grad_out: Tensor, run: Runner) -> None:
        self.problem, self.tensors, self.grad_out, self.run = problem, tensors, grad_out, run
        self.call, self.variant = kernel_inputs(problem, tensors), variant_of(problem)

    def gradients(self, outputs: Outputs, grad_lse: Tensor | None) -> Gradients:
        wanted = self.problem.gradients
        gradients = self._prepare(outputs, grad_lse)
        if "q" in wanted:
            gradients |= self._queries()
        for names in ("kv",) if keys_share_a_pass(self.problem) else ("k", "v"):
            if any(name in wanted for name in names):
                gradients |= self._keys(names)
        for index, bias in enumerate(self.tensors.biases):
            if f"bias{index}" in wanted:
                gradients[f"bias{index}"] = self._term(bias, index)
        if (alibi := self.tensors.alibi) is not None and "alibi" in wanted:
            gradients["alibi"] = self._term(alibi[..., None, None], None).view(alibi.shape)
        return gradients

    def _prepare(self, outputs: Outputs, grad_lse: Tensor | None) -> Gradients:
        """Works out the statistics, and with them the gradient of the sinks."""
        problem, lse = self.problem, outputs.lse.contiguous()
        correction = None if self.variant.folded else torch.empty_like(lse)
        statistics = Statistics(torch.empty_like(lse), correction, torch.empty_like(lse))
        self.common = (self.call, tokens(self.grad_out, problem.layout), statistics)
        grad_sinks = torch.zeros_like(lse) if "sinks" in problem.gradients else None
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        own = (tokens(outputs.out, problem.layout), lse, grad_lse, grad_sinks)

        def plan(tile: Tile) -> Launch:
            grid = (problem.batch * problem.q_heads * _ceil_div(problem.q_len, tile.owned),)
            arguments = (*self.common, *own, self.variant, tile.owned, tile.step)
            return Launch(prepare, grid, arguments, tile.warps, 1)

        self.run(problem, "grad_queries", plan)
        if grad_sinks is None or self.tensors.sinks is None:
            return {}
        other_axes = -1 if problem.layout == "thd" else (0, -1)
        return {"sinks": grad_sinks.sum(other_axes).to(self.tensors.sinks.dtype)}

    def _queries(self) -> Gradients:
        problem = self.problem
        grad_q = self._new_gradient(self.tensors.q, problem.has_q_lens)

        def plan(tile: Tile) -> Launch:
            grid = (problem.batch * problem.q_heads * _ceil_div(problem.q_len, tile.owned),)
            own = (tokens(grad_q, problem.layout), *_kv_descriptors(problem, self.tensors, tile))
            arguments = (*self.common, *own, self.variant, tile.owned, tile.step)
            return Launch(grad_queries, grid, arguments, tile.warps, tile.stages)

        self.run(problem, "grad_queries", plan)
        return {"q": grad_q}

    def _keys(self, names: str) -> Gradients:
        problem, layout = self.problem, self.problem.layout
        gradients = {
            name: self._new_gradient(x, problem.has_kv_lens)
            for name, x in (("k", self.tensors.k), ("v", self.tensors.v))
            if name in names and name in problem.gradients
        }
        own = [tokens(gradients[name], layout) if name in gradients else None for name in "kv"]

        def plan(tile: Tile) -> Launch:
            grid = (problem.batch * problem.kv_heads * _ceil_div(problem.kv_len, tile.owned),)
            descriptors = [descriptor(x, layout, tile) for x in (self.tensors.q, self.grad_out)]
            arguments = (*self.common, *own, *descriptors, self.variant, tile.owned, tile.step)
            return Launch(grad_keys, grid, arguments, tile.warps, tile.stages)

        self.run(problem, "grad_keys", plan)
        return gradients

    def _term(self, term: Tensor, bias: int | None) -> Tensor:
        """The gradient of bias number `bias`, or of the slopes."""
        problem, shape = self.problem, ScoreTerm.of(term).shape
        shares = term

        def plan(tile: Tile) -> Launch:
            nonlocal shares
            tiles = _ceil_div(problem.q_len, tile.owned), _ceil_div(problem.kv_len, tile.step)
            axes = list(zip(shape, (problem.batch, problem.q_heads, *tiles), strict=True))
            owned = [1 if size == 1 else extent for size, extent in axes]
            summed = [extent if size == 1 else 1 for size, extent in axes]
            # A small term has too few tiles to fill the GPU, so several programs share each sum.
            room = _OCCUPANCY * multiprocessors(problem) // max(math.prod(owned), 1)
            count = max(min(room, math.prod(summed)), 1)
            dtype = term.dtype if math.prod(summed) == 1 else torch.float32
            shares = term.new_empty((count, *term.shape), dtype=dtype)
            extents = tuple(map(sealed, owned)), tuple(map(sealed, summed))
            constants = (self.variant, bias, shape[2] != 1, shape[3] != 1, tile.owned, tile.step)
            arguments = (*self.common, shares, *extents, *constants)
            return Launch(grad_term, (math.prod(owned), count), arguments, tile.warps, 1)

        self.run(problem, "grad_queries", plan)
        return (shares[0] if len(shares) == 1 else shares.sum(0)).to(term.dtype)

    def _new_gradient(self, x: Tensor, has_lens: bool) -> Tensor:
        padded = _has_padding(has_lens, self.problem)
        return x.new_zeros(x.shape) if padded else x.new_empty(x.shape)


def _dense_rows(x: Tensor) -> Tensor:
    """Kernels take any strides. But for rows that they read many times, one copy is far cheaper."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _with_dense_rows(tensors: Tensors) -> Tensors:
    q, k, v = map(_dense_rows, tensors[:3])
    return tensors._replace(q=q, k=k, v=v)


def _has_padding(has_lens: bool, problem: Problem) -> bool:
    """Whether some tokens may belong to no sequence. Kernels write only the others."""
    return has_lens or problem.layout == "thd"


def _splits(problem: Problem, packs: int) -> int:
    """Into how many splits decode cuts each sequence's keys, or 0 if it writes the output itself.

    Which of the two does not depend on the keys' length, so a growing cache compiles nothing.
    """
    room = _OCCUPANCY * multiprocessors(problem) // max(packs, 1)
    if not is_decode(problem) or room < 2:
        return 0
    seen = problem.kv_len
    if problem.left is not None and problem.right is not None:
        seen = min(seen, problem.left + problem.q_len + problem.right)
    return max(min(room, seen // _FEWEST_KEYS_A_SPLIT, _MAX_SPLITS), 1)


def _kv_descriptors(problem: Problem, tensors: Tensors, tile: Tile) -> list[object]:
    if problem.page_size is not None:
        return [None, None]
    return [descriptor(x, problem.layout, tile) for x in (tensors.k, tensors.v)]


def _ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)
