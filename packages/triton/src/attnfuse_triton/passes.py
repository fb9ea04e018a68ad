"""Forward and backward on the host: their buffers, and which plans fill them in what order."""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, ScoreTerm, Tensors, empty_outputs
from attnfuse_triton import plans
from attnfuse_triton.arguments import variant_of
from attnfuse_triton.launch import Runner, TiledPlanner, multiprocessors
from attnfuse_triton.tiles import Stage, is_decode, keys_share_a_pass, tile_for

# The programs per SM to aim for, where work can be split freely.
_OCCUPANCY = 2
_MIN_KEYS_PER_SPLIT = 256
# Kernels assume that these are contiguous.
_INDICES = (
    *("q_lens", "kv_lens", "kv_starts", "cu_seqlens_q", "cu_seqlens_kv"),
    *("page_table", "sparse_runs"),
)


def forward(problem: Problem, tensors: Tensors, run: Runner) -> Outputs:
    decodes = is_decode(problem)
    is_cache = problem.page_size is not None or problem.kv_dtype is not None
    tensors = _readable(problem, tensors, in_place=decodes or is_cache)
    out, lse = outputs = empty_outputs(tensors, problem.layout)
    if _has_padding(problem.has_q_lens, problem):
        out.zero_()
        lse.fill_(-torch.inf)
    partials: tuple[Tensor, ...] = ()
    if decodes and (splits := _splits(problem, tensors)):
        rows = lse.numel()
        partials = lse.new_empty(rows, splits, problem.v_head_dim), lse.new_empty(rows, splits, 2)
    run(problem, "decode" if decodes else "prefill", plans.attend, tensors, out, lse, *partials)
    return outputs


def backward(
    problem: Problem,
    tensors: Tensors,
    outputs: Outputs,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    run: Runner,
) -> Gradients:
    tensors = _readable(problem, tensors, in_place=False)
    return _BackwardPass(problem, tensors, _dense_rows(grad_out), run).gradients(outputs, grad_lse)


class _BackwardPass:
    def __init__(self, problem: Problem, tensors: Tensors, grad_out: Tensor, run: Runner) -> None:
        self.problem, self.tensors, self.grad_out, self.run = problem, tensors, grad_out, run

    def gradients(self, outputs: Outputs, grad_lse: Tensor | None) -> Gradients:
        wanted = self.problem.gradients
        gradients = self._prepare(outputs, grad_lse)
        if "q" in wanted:
            gradients["q"] = self._new_gradient(self.tensors.q, self.problem.has_q_lens)
            self._run("grad_queries", plans.grad_queries, gradients["q"])
        for names in ("kv",) if keys_share_a_pass(self.problem) else ("k", "v"):
            if any(name in wanted for name in names):
                gradients |= self._keys(names)
        for index, bias in enumerate(self.tensors.biases):
            if f"bias{index}" in wanted:
                gradients[f"bias{index}"] = self._term(bias, index)
        if (alibi := self.tensors.alibi) is not None and "alibi" in wanted:
            gradients["alibi"] = self._term(alibi[..., None, None], None).view(alibi.shape)
        return gradients

    def _run(self, stage: Stage, plan: TiledPlanner, *own: Tensor | None) -> None:
        self.run(self.problem, stage, plan, self.tensors, self.grad_out, *self.statistics, *own)

    def _prepare(self, outputs: Outputs, grad_lse: Tensor | None) -> Gradients:
        """Works out the statistics, and with them the gradient of the sinks."""
        problem, lse = self.problem, outputs.lse.contiguous()
        correction = None if variant_of(problem).folded else torch.empty_like(lse)
        self.statistics = torch.empty_like(lse), correction, torch.empty_like(lse)
        grad_sinks = torch.zeros_like(lse) if "sinks" in problem.gradients else None
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        self._run("grad_queries", plans.prepare, outputs.out, lse, grad_lse, grad_sinks)
        if grad_sinks is None or self.tensors.sinks is None:
            return {}
        other_axes = -1 if problem.layout == "thd" else (0, -1)
        return {"sinks": grad_sinks.sum(other_axes).to(self.tensors.sinks.dtype)}

    def _keys(self, names: str) -> Gradients:
        gradients = {
            name: self._new_gradient(x, self.problem.has_kv_lens)
            for name, x in (("k", self.tensors.k), ("v", self.tensors.v))
            if name in names and name in self.problem.gradients
        }
        self._run("grad_keys", plans.grad_keys, gradients.get("k"), gradients.get("v"))
        return gradients

    def _term(self, term: Tensor, bias: int | None) -> Tensor:
        """The gradient of bias number `bias`, or of the slopes."""
        problem, plan = self.problem, plans.GradTerm(bias, ScoreTerm.of(term).shape)
        owned, summed = map(math.prod, plan.extents(problem, tile_for(problem, "grad_queries")))
        # A small term has too few tiles to fill the GPU, so several programs share each sum.
        count = max(min(_OCCUPANCY * multiprocessors(problem) // max(owned, 1), summed), 1)
        dtype = term.dtype if count == 1 else torch.float32
        shares = term.new_empty((count, *term.shape), dtype=dtype)
        self._run("grad_queries", plan, shares)
        return shares[0] if count == 1 else shares.sum(0).to(term.dtype)

    def _new_gradient(self, x: Tensor, has_lens: bool) -> Tensor:
        padded = _has_padding(has_lens, self.problem)
        return x.new_zeros(x.shape) if padded else x.new_empty(x.shape)


def _readable(problem: Problem, tensors: Tensors, in_place: bool) -> Tensors:
    """The tensors in the form that kernels take. Most calls have it already."""
    changes: dict[str, Any] = {}
    if not in_place:
        for name, x in (("q", tensors.q), ("k", tensors.k), ("v", tensors.v)):
            if (dense := _dense_rows(x)) is not x:
                changes[name] = dense
    if problem.uneven or tensors.sparse_runs is not None:  # Paged calls have lengths.
        for name in _INDICES:
            if (x := getattr(tensors, name)) is not None and not x.is_contiguous():
                changes[name] = x.contiguous()
    if problem.kv_dtype == torch.float8_e4m3fn:
        changes |= {"k": tensors.k.view(torch.uint8), "v": tensors.v.view(torch.uint8)}
    if tensors.mask is not None:
        changes["mask"] = tensors.mask.view(torch.uint8)
    return tensors._replace(**changes) if changes else tensors


def _dense_rows(x: Tensor) -> Tensor:
    """Kernels take any strides. But for rows that they read many times, one copy is far cheaper."""
    return x if x.stride()[-1] == 1 else x.contiguous()


def _has_padding(has_lens: bool, problem: Problem) -> bool:
    """Whether some tokens may belong to no sequence. Kernels write only the others."""
    return has_lens or problem.layout == "thd"


def _splits(problem: Problem, tensors: Tensors) -> int:
    """Into how many splits decode cuts each sequence's keys, or 0 if it writes the output itself.

    Whether it is 0 does not depend on the keys' length, so a growing cache compiles nothing new.
    """
    packs = problem.batch * problem.q_heads // plans.heads_per_tile(problem, tensors)
    room = _OCCUPANCY * multiprocessors(problem) // max(packs, 1)
    if room < 2 or problem.batch_invariant:
        return 0
    seen = problem.kv_len
    if problem.left is not None and problem.right is not None:
        seen = min(seen, problem.left + problem.q_len + problem.right)
    return max(min(room, seen // _MIN_KEYS_PER_SPLIT, plans.MAX_SPLITS), 1)
