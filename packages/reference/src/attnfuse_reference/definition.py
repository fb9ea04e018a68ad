"""What attention means, step by step. It holds every score that it is asked for.

The reference runs it whole, `attention_weights` for some rows, and higher derivatives by blocks.
"""

import functools

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, lse_dtype
from attnfuse_core.dropout import keep_mask
from attnfuse_core.fp8 import dequantized, with_center
from attnfuse_core.scores import over_every_score
from attnfuse_core.sequences import Indices, Sequences, sequences_of
from attnfuse_core.sparse import mask_at
from attnfuse_reference.programs import Evaluation


class Definition:
    """A call, or some `indices` of it. Its attributes are the steps that gradients need again.

    Autograd can differentiate it again and again, and Dynamo can trace it. Autocast must be off.
    """

    def __init__(self, problem: Problem, tensors: Tensors, indices: Indices | None = None) -> None:
        # 1. Any layout and storage becomes zero-padded [B, Hq, S, D], in the accumulation dtype.
        indices = Indices.of(problem) if indices is None else indices
        k_scale, tensors = tensors.k_scale, dequantized(tensors, torch.float32)
        dtypes = [lse_dtype(problem.dtype), *(bias.dtype for bias in problem.biases)]
        self.dtype = dtype = functools.reduce(torch.promote_types, dtypes)
        self.queries, self.keys = queries, keys = sequences_of(problem, tensors, indices)
        q, k, v = queries.pad(tensors.q), keys.pad(tensors.k), keys.pad(tensors.v)
        if tensors.k_center is not None and k_scale is not None:
            k = with_center(k, keys.pad(k_scale), tensors.k_center[:, :, None])
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if problem.group != 1:
            k, v = [x.repeat_interleave(problem.group, dim=1) for x in (k, v)]

        # 2. Which keys each query sees.
        visible = visible_keys(problem, tensors, queries, keys)
        if visible is not None:
            # A key that no query sees may hold anything, and a weight of 0 would not silence a NaN.
            is_seen = visible.any(dim=-2)[..., None]
            k, v = k.where(is_seen, 0), v.where(is_seen, 0)
        self.q, self.k, self.v = q, k, v

        def hidden_as(fill: float, scores: Tensor) -> Tensor:
            return scores if visible is None else scores.where(visible, fill)

        # 3. The scores. `baddbmm`'s alpha may round each scaled key, which shows in large ones.
        scores = (q @ k.mT).mul_(problem.scale)
        if problem.softcap is not None:  # Before every mask: capping -inf would unhide a key.
            self.tanh = torch.tanh(scores / problem.softcap)
            scores = problem.softcap * self.tanh
        if problem.score_mod is not None and scores.numel() != 0:
            # What it makes of a hidden score, even NaN, must not reach the gradients of q and k.
            modify = over_every_score(problem.score_mod, takes_score=True)
            scores = modify(hidden_as(0, scores), *indices).to(dtype)
        if problem.score_program is not None:
            self.program = Evaluation(problem.score_program, tensors, hidden_as(0, scores), indices)
            scores = self.program.result()
        for index, bias in enumerate(tensors.biases):
            if index == problem.reset_after and tensors.mask is not None:
                scores = scores.where(tensors.mask, 0)
            scores = scores + bias
        if tensors.alibi is not None:
            slopes = tensors.alibi.to(dtype)[..., None, None]
            scores = scores - slopes * distances(problem, queries, keys)
        scores = hidden_as(-torch.inf, scores)
        if problem.score_program is not None:
            self.program.check(scores != -torch.inf)

        # 4. Softmax. A sink is one more column, with no value behind it.
        logits, count = scores, scores.shape[-1]
        if tensors.sinks is not None or count == 0:
            sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
            if tensors.sinks is not None:
                sink = tensors.sinks.to(dtype)[:, None, None].expand_as(sink)
            logits = torch.cat([scores, sink], dim=-1)
        peak = logits.detach().amax(dim=-1, keepdim=True)
        # A row of -inf would give NaN. It gets zeros for logits, and its results are set aside.
        self.is_seeing = peak != -torch.inf
        is_modified = problem.score_mod is not None or problem.score_program is not None
        may_be_blind = visible is not None or is_modified or count == 0
        self._logits = logits.where(self.is_seeing, 0) if may_be_blind else logits
        self._peak = peak.where(self.is_seeing, 0)
        weights = self._logits.softmax(dim=-1)
        self._p = weights if logits is scores else weights[..., :count]
        self.p_sink = weights[..., count:]

        # 5. Dropout.
        self._dropout_factor: Tensor | None = None
        if problem.dropout and tensors.seed is not None:
            kept = keep_mask(problem, tensors.seed, indices)
            self._dropout_factor = kept.to(dtype) / (1 - problem.dropout)

    # 6. The results, each for the callers that want it.

    def out(self) -> Tensor:
        return (self.dropped(self._p) @ self.v).where(self.is_seeing, 0)

    def lse(self, fill: float = -torch.inf) -> Tensor:
        """[B, H, Sq, 1]. torch's logsumexp would get its gradient from its rounded result."""
        total = (self._logits - self._peak).exp().sum(dim=-1, keepdim=True)
        return (self._peak + total.log()).where(self.is_seeing, fill)

    def probabilities(self) -> Tensor:
        """Each key's weight, before dropout."""
        return self._p.where(self.is_seeing, 0)

    def dropped(self, x: Tensor) -> Tensor:
        return x if self._dropout_factor is None else x * self._dropout_factor


def visible_keys(
    problem: Problem, tensors: Tensors, queries: Sequences, keys: Sequences
) -> Tensor | None:
    """Broadcasts to [B, H, Sq, Skv]. None if nothing can hide a key."""
    rules, diagonal = [], _diagonal(problem, queries, keys)
    if queries.is_padded or keys.is_padded:
        rules += [queries.real[:, None, :, None], keys.real[:, None, None, :]]
    if tensors.kv_starts is not None:
        rules.append(keys.positions >= tensors.kv_starts[:, None, None, None])
    if tensors.mask is not None and problem.reset_after is None:
        rules.append(tensors.mask)
    if tensors.sparse_queries is not None and tensors.sparse_runs is not None:
        rules.append(mask_at(tensors.sparse_queries, tensors.sparse_runs, keys.positions))
    if problem.left is not None:
        rules.append(keys.positions >= diagonal - problem.left)
    if problem.right is not None:
        rules.append(keys.positions <= diagonal + problem.right)
    rules += [bias != -torch.inf for bias in tensors.biases[problem.reset_after or 0 :]]
    return torch.atleast_2d(functools.reduce(torch.bitwise_and, rules)) if rules else None


def distances(problem: Problem, queries: Sequences, keys: Sequences) -> Tensor:
    """How far each key lies from its query's diagonal."""
    return (keys.positions - _diagonal(problem, queries, keys)).abs()


def _diagonal(problem: Problem, queries: Sequences, keys: Sequences) -> Tensor:
    """[B or 1, 1, Sq, 1]: the position of the key that each query lines up with."""
    diagonal = queries.positions[None]
    if problem.align == "bottom_right":
        diagonal = diagonal + keys.lengths - queries.lengths
    return diagonal[:, None, :, None]
