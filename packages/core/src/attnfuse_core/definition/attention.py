"""What attention means. It holds every score that it is asked for."""

import functools

import torch
from torch import Tensor

from attnfuse_core.call import ScoreMod, Tensors
from attnfuse_core.definition.dropout import keep_mask
from attnfuse_core.definition.programs import Evaluation
from attnfuse_core.definition.sequences import Indices, Sequences
from attnfuse_core.definition.sight import Sight
from attnfuse_core.fp8 import dequantized, with_center
from attnfuse_core.layout import lse_dtype
from attnfuse_core.problem import Problem
from attnfuse_core.scores import over_every_score


class Attention:
    """A call, or some `indices` of it, on padded [B, H, S, D] tensors in the accumulation dtype.

    Autograd can differentiate it again and again, and Dynamo can trace it. Autocast must be off.
    """

    def __init__(self, problem: Problem, tensors: Tensors, indices: Indices | None = None) -> None:
        indices = Indices.of(problem) if indices is None else indices
        k_scale, tensors = tensors.k_scale, dequantized(tensors, torch.float32)
        dtypes = [lse_dtype(problem.dtype), *(bias.dtype for bias in problem.biases)]
        self.dtype = dtype = functools.reduce(torch.promote_types, dtypes)
        self.queries = queries = Sequences.of_queries(problem, tensors, indices.queries)
        self.keys = keys = Sequences.of_keys(problem, tensors, indices.keys)
        self.q = queries.pad(tensors.q).to(dtype)
        k = keys.pad(tensors.k)
        if tensors.k_center is not None and k_scale is not None:
            k = with_center(k, keys.pad(k_scale), tensors.k_center[:, :, None])
        self.k = _for_each_head(k.to(dtype), problem)
        self.v = _for_each_head(keys.pad(tensors.v).to(dtype), problem)

        self.sight = Sight(problem, tensors, queries, keys)
        self.visible = self.sight.visible
        if self.visible is not None:
            # A key that no query sees may hold anything, and a weight of 0 would not silence a NaN.
            is_seen = self.visible.any(dim=-2)[..., None]
            self.k, self.v = self.k.where(is_seen, 0), self.v.where(is_seen, 0)

        # The cap comes before every mask: capping -inf would unhide a key.
        scores = _scaled_products(self.q, self.k, problem.scale)
        if problem.softcap is not None:
            self.tanh = torch.tanh(scores / problem.softcap)
            scores = problem.softcap * self.tanh
        if problem.score_mod is not None:
            # What it makes of a hidden score, even NaN, must not reach the gradients of q and k.
            scores = _modified(self._hidden_as(0, scores), problem.score_mod, indices).to(dtype)
        if (text := problem.score_program) is not None:
            self.program = Evaluation(text, tensors, self._hidden_as(0, scores), indices)
            scores = self.program.result()
        for index, bias in enumerate(tensors.biases):
            if index == problem.reset_after and tensors.mask is not None:
                scores = scores.where(tensors.mask, 0)
            scores = scores + bias
        if tensors.alibi is not None:
            scores = scores - tensors.alibi.to(dtype)[..., None, None] * self.sight.distance()

        scores = self._hidden_as(-torch.inf, scores)
        if problem.score_program is not None:
            self.program.check(scores != -torch.inf)
        is_modified = problem.score_mod is not None or problem.score_program is not None
        self._softmax(scores, tensors.sinks, may_hide=self.visible is not None or is_modified)

        self.dropout_factor: Tensor | None = None
        if problem.dropout and tensors.seed is not None:
            kept = keep_mask(problem, tensors.seed, indices)
            self.dropout_factor = kept.to(dtype) / (1 - problem.dropout)

    def out(self) -> Tensor:
        return (self.dropped(self._p) @ self.v).where(self.is_seeing, 0)

    def lse(self, fill: float = -torch.inf) -> Tensor:
        """[B, H, Sq, 1]. torch's logsumexp would get its gradient from its rounded result."""
        total = (self._logits - self._peak).exp().sum(dim=-1, keepdim=True)
        return (self._peak + total.log()).where(self.is_seeing, fill)

    def probabilities(self) -> Tensor:
        """Of the keys, before dropout."""
        return self._p.where(self.is_seeing, 0)

    def dropped(self, x: Tensor) -> Tensor:
        return x if self.dropout_factor is None else x * self.dropout_factor

    def _hidden_as(self, fill: float, scores: Tensor) -> Tensor:
        return scores if self.visible is None else scores.where(self.visible, fill)

    def _softmax(self, scores: Tensor, sinks: Tensor | None, may_hide: bool) -> None:
        """The sink is one more column, with no value behind it."""
        logits, keys = scores, scores.shape[-1]
        if sinks is not None or keys == 0:
            sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
            if sinks is not None:
                sink = sinks.to(self.dtype)[:, None, None].expand_as(sink)
            logits = torch.cat([scores, sink], dim=-1)
        peak = logits.detach().amax(dim=-1, keepdim=True)
        # A row of -inf would give NaN. It gets zeros for logits, and its results are set aside.
        self.is_seeing = peak != -torch.inf
        self._peak = peak.where(self.is_seeing, 0)
        self._logits = logits.where(self.is_seeing, 0) if may_hide or keys == 0 else logits
        weights = self._logits.softmax(dim=-1)
        self._p = weights if logits is scores else weights[..., :keys]
        self.p_sink = weights[..., keys:]


def _scaled_products(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """Not `baddbmm`'s alpha: that may round each scaled key, which shows in large scores."""
    return (q @ k.mT).mul_(scale)


def _for_each_head(x: Tensor, problem: Problem) -> Tensor:
    return x if problem.group == 1 else x.repeat_interleave(problem.group, dim=1)


def _modified(scores: Tensor, score_mod: ScoreMod, indices: Indices) -> Tensor:
    """Applies `score_mod` to each score, with its four indices."""
    if scores.numel() == 0:
        return scores
    return over_every_score(score_mod, takes_score=True)(scores, *indices)
