"""Folds every mask and bias into the one additive bias that torch's kernels take."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Feature, Problem, Tensors, lse_dtype
from attnfuse_core.layout import unexpanded, with_axes
from attnfuse_sdpa.kernels import Kernel

# Replaces a bias such as finfo.min. It is large enough to absorb any score, yet a kernel can
# multiply it by log2(e) and divide again with no overflow or rounding.
_FLOOR = -(2.0**100)


class SpecialRows(NamedTuple):
    """The rows of a bias on which torch's kernels and attnfuse disagree. Each is [.., Sq, 1]."""

    # No key is visible.
    masked: Tensor
    # The bias is so far from 0 that scores vanish in rounding, and the row averages v.
    uniform: Tensor
    # The row's largest bias.
    peak: Tensor

    def lse_from_kernel(self, lse: Tensor) -> Tensor:
        return torch.where((self.masked | self.uniform)[..., 0], self.peak[..., 0], lse)

    def lse_for_kernel(self, lse: Tensor) -> Tensor:
        return lse.masked_fill(self.masked[..., 0], 0).masked_fill(self.uniform[..., 0], _FLOOR)

    def overcount(self, bias: Tensor, kv_len: int) -> Tensor:
        """The sum of exp(score - lse) in each row: n in a uniform one, whose lse loses ln(n)."""
        keys = (bias.expand(-1, -1, -1, kv_len) > -torch.inf).sum(dim=-1, keepdim=True)
        return keys.where(self.uniform, 1)


def has_band(problem: Problem) -> bool:
    """Whether causality or a window hides any key. Causality hides none from one last query."""
    sees_the_end = problem.q_len == 1 and problem.align == "bottom_right"
    return problem.left is not None or (problem.right is not None and not sees_the_end)


def needs_bias(problem: Problem, kernel: Kernel) -> bool:
    """Whether the problem takes more than the kernel's causal flag."""
    if problem.biases or problem.mask or problem.dropout or problem.uneven:
        return True
    if not has_band(problem):
        return False
    same_diagonal = problem.align == kernel.align or problem.q_len == problem.kv_len
    has_empty_rows = problem.align == "bottom_right" and problem.q_len > problem.kv_len
    return Feature.WINDOW in problem.features or not same_diagonal or has_empty_rows


def real_tokens(lens: Tensor, length: int, starts: Tensor | None = None) -> Tensor:
    """[B, 1, S, 1]: True at a token, False in the padding."""
    positions = torch.arange(length, device=lens.device)[:, None]
    real = positions < lens[:, None, None, None]
    return real if starts is None else real & (positions >= starts[:, None, None, None])


def fold(problem: Problem, tensors: Tensors, kernel: Kernel) -> tuple[Tensor, SpecialRows | None]:
    """The bias, 4-D and broadcast where its terms allow, and the rows that need fixing up."""
    terms = [with_axes(bias, 4) for bias in tensors.biases]
    # A bias that trains needs a gradient for each of its elements, expanded or not.
    if Feature.BIAS_GRADIENT not in problem.features:
        terms = [unexpanded(term) for term in terms]
    dtype = problem.dtype
    if kernel.float32_bias and [term.dtype for term in terms] not in ([], [dtype]):
        dtype = lse_dtype(dtype)
    terms = [term.to(dtype) for term in terms] or [tensors.q.new_zeros(1, 1, 1, 1)]
    bias = functools.reduce(torch.add, terms)
    if conditions := _visibility(problem, tensors):
        bias = bias.where(functools.reduce(torch.logical_and, conditions), -torch.inf)

    peak = bias.amax(dim=-1, keepdim=True).to(lse_dtype(dtype))
    is_huge = peak.abs() > 8 / torch.finfo(peak.dtype).eps  # Here, floats lie at least 8 apart.
    if bias.is_cpu and not is_huge.any():  # On a GPU, reading the answer would synchronise.
        return bias, None
    masked = peak == -torch.inf
    rows = SpecialRows(masked, is_huge & ~masked, peak)
    if tensors.biases and dtype != torch.float16:  # No other row can be uniform.
        levelled = torch.where(bias == peak.to(dtype), bias.new_full((), _FLOOR), -torch.inf)
        bias = levelled.where(rows.uniform, bias)
    return bias, rows


def _visibility(problem: Problem, tensors: Tensors) -> list[Tensor]:
    """Conditions that a visible key meets. Each broadcasts to [B, Hq, Sq, Skv]."""
    conditions = [] if tensors.mask is None else [unexpanded(with_axes(tensors.mask, 4))]
    q_len: Tensor | int = problem.q_len
    kv_len: Tensor | int = problem.kv_len
    if tensors.q_lens is not None:
        conditions.append(real_tokens(tensors.q_lens, problem.q_len))
        q_len = tensors.q_lens[:, None, None, None]
    if tensors.kv_lens is not None:
        conditions.append(real_tokens(tensors.kv_lens, problem.kv_len, tensors.kv_starts).mT)
        kv_len = tensors.kv_lens[:, None, None, None]
    if has_band(problem):
        keys = torch.arange(problem.kv_len, device=problem.device)
        diagonal = torch.arange(problem.q_len, device=problem.device)[:, None]
        if problem.align == "bottom_right":
            diagonal = diagonal + (kv_len - q_len)
        if problem.left is not None:
            conditions.append(keys >= diagonal - problem.left)
        if problem.right is not None:
            conditions.append(keys <= diagonal + problem.right)
    return conditions
