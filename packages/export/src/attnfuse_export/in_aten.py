"""The forward op in ATen operators. Nothing here compares sizes, so dynamic ones stay dynamic."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

import attnfuse_reference
from attnfuse_core import Feature, Options, Problem, Tensors, UnsupportedError, as_bhsd, from_bhsd
from attnfuse_core.layout import empty_outputs, token_axis
from attnfuse_core.problem import paged_length
from attnfuse_core.sequences import sequences_of
from attnfuse_reference.definition import distances, visible_keys

_SDPA_FEATURES = {
    Feature.GROUPED_HEADS,
    Feature.UNEQUAL_HEAD_DIMS,
    Feature.WINDOW,
    Feature.BIAS,
    Feature.ALIBI,
    Feature.MASK,
    Feature.SPARSE_MASK,
    Feature.LENGTHS,
    Feature.PACKED,
    Feature.PAGED,
}


def forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    if options.batch_invariant:
        raise UnsupportedError(
            "num_splits=1 asks for the same bits in any batch, which standard operators don't give"
        )
    problem = _problem_of(tensors, options)
    if _fits_sdpa(problem):
        out = _on_sdpa(problem, tensors)
        lse = torch.zeros_like(empty_outputs(tensors, problem.layout).lse)  # Nobody asked for it.
    else:
        out, lse = attnfuse_reference.forward(problem, tensors)
    # Later views count on the op's strides.
    order = problem.out_order or "bhsd"
    out = as_bhsd(from_bhsd(out, order).clone(memory_format=torch.contiguous_format), order)
    return out, lse.contiguous()


def _problem_of(tensors: Tensors, options: Options) -> Problem:
    """`Problem.of` would compare the window and the stated lengths with the sizes."""
    blank = options._replace(window_left=None, window_right=None, max_seqlen_q=0, max_seqlen_kv=0)
    blank = blank._replace(gradients="")  # Autograd differentiates the operators themselves.
    q_len, kv_len = (x.shape[token_axis(options.layout)] for x in tensors[:2])
    if tensors.cu_seqlens_q is not None:
        q_len = _longest(tensors.cu_seqlens_q, options.max_seqlen_q)
    if tensors.cu_seqlens_kv is not None:
        kv_len = _longest(tensors.cu_seqlens_kv, options.max_seqlen_kv)
    if tensors.page_table is not None:
        kv_len = paged_length(tensors.page_table, tensors.k.shape[2], options)
    left, right = options.window_left, 0 if options.causal else options.window_right
    problem = Problem.of(tensors, blank, gpu_of=lambda device: None)
    return problem._replace(q_len=q_len, kv_len=kv_len, left=left, right=right)


def _longest(offsets: Tensor, stated: int | None) -> Any:
    longest: Any = offsets.diff().max().item() if stated is None else stated
    return longest if isinstance(longest, int) else torch.sym_max(longest, 2)  # For `_suits_sdpa`.


def _fits_sdpa(problem: Problem) -> bool:
    """Whether SDPA can express it with one bias in q's dtype. ONNX needs a positive scale."""
    computes_bias = problem.has_alibi or len(problem.biases) > 1
    rounds_bias = any(bias.dtype != problem.dtype for bias in problem.biases) or (
        computes_bias and problem.dtype.itemsize < 4
    )
    # `features` would ask whether the window's right bound, which may be a symbol, is 0.
    features = problem._replace(right=None).features
    return (
        _SDPA_FEATURES.issuperset(features)
        and not rounds_bias
        and problem.scale > 0
        and all(map(_suits_sdpa, (problem.batch, problem.q_len, problem.kv_len)))
    )


def _suits_sdpa(size: Any) -> bool:
    """Tracing SDPA asks whether a size is 0 or 1, which one that depends on data can't say."""
    if isinstance(size, int):
        return size > 0
    return not has_free_unbacked_symbols(size) or statically_known_true(size > 1)


def _on_sdpa(problem: Problem, tensors: Tensors) -> Tensor:
    sdpa = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        scale=problem.scale,
        enable_gqa=bool(problem.q_heads != problem.kv_heads),
    )
    queries, keys = sequences_of(problem, tensors)
    q, k, v = queries.pad(tensors.q), keys.pad(tensors.k), keys.pad(tensors.v)
    if _needs_no_mask(problem, tensors):
        return queries.unpad(sdpa(q, k, v, is_causal=problem.right is not None))

    visible = queries.real[:, None, :, None] & keys.real[:, None, None, :]  # ONNX wants both axes.
    if (seen := visible_keys(problem, tensors, queries, keys)) is not None:
        visible = visible & seen
    terms = [*tensors.biases]
    if tensors.alibi is not None:
        slopes = tensors.alibi.to(q.dtype)[..., None, None]
        terms.append(-slopes * distances(problem, queries, keys))
    bias = functools.reduce(torch.add, terms) if terms else q.new_zeros(())
    if tensors.biases:  # ONNX Runtime would treat finfo.min as -inf.
        limits = torch.finfo(bias.dtype)
        bias = bias.clamp(min=limits.min * (1 - limits.eps))
    # Runtimes disagree on a fully masked row, so we unmask such rows and zero their output.
    sees_any = visible.any(dim=-1, keepdim=True)
    bias = bias.where(visible, -torch.inf).where(sees_any, 0)
    return queries.unpad(sdpa(q, k, v, bias).where(sees_any, 0))


def _needs_no_mask(problem: Problem, tensors: Tensors) -> bool:
    if problem.uneven or problem.has_alibi or tensors.has_terms() or problem.left is not None:
        return False
    if problem.right is None:
        return True
    return statically_known_true(problem.right == 0) and (
        problem.align == "top_left" or statically_known_true(problem.q_len == problem.kv_len)
    )
