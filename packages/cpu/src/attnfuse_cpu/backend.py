"""The backend's functions: what the kernel takes, and how a call reaches it."""

import torch
from torch import Tensor

from attnfuse_core import Feature, Gradients, Outputs, Problem, Support, Tensors, empty_outputs
from attnfuse_cpu.builds import current_build, current_pool
from attnfuse_cpu.views import view

_SUPPORT = Support(
    device_types=("cpu",),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    max_head_dim=576,
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.BIAS,
        Feature.ALIBI,
        Feature.MASK,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.PACKED,
        Feature.DROPOUT,
        Feature.LSE,
    },
)


def refusals(problem: Problem) -> list[str]:
    return _SUPPORT.refusals(problem)


def kernel_name(problem: Problem) -> str:
    return current_build().name


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    out, lse = outputs = empty_outputs(tensors, problem.layout)
    if problem.has_q_lens or problem.layout == "thd":  # The kernel writes only real rows.
        out.zero_()
        lse.fill_(-torch.inf)
    axes = problem.layout.replace("t", "s")
    alibi, sinks = (None if x is None else x.float() for x in (tensors.alibi, tensors.sinks))
    views = {
        "q": view(tensors.q, axes),
        "k": view(tensors.k, axes),
        "v": view(tensors.v, axes),
        "out": view(out, axes),
        "lse": view(lse, "bhs"),
        "alibi": None if alibi is None else view(alibi, "bh"),
        "sinks": None if sinks is None else view(sinks, "h"),
        "mask": None if tensors.mask is None else view(tensors.mask, "bhsd"),
    }
    biases = [view(bias, "bhsd") for bias in tensors.biases]
    seed = 0 if tensors.seed is None else int(tensors.seed)
    sequences = _sequences(problem, tensors)
    current_build().forward(current_pool(), problem, sequences, views, biases, seed)
    return outputs


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    raise NotImplementedError("the cpu backend refuses every problem that needs gradients")


def _sequences(problem: Problem, tensors: Tensors) -> list[tuple[int, int, int, int]]:
    """For each sequence, where its queries start and how many there are, then the same for keys."""

    def extents(longest: int, lens: Tensor | None, offsets: Tensor | None) -> list[list[int]]:
        if offsets is None:
            return [
                [0] * problem.batch,
                [longest] * problem.batch if lens is None else lens.tolist(),
            ]
        return [offsets[:-1].tolist(), (offsets.diff() if lens is None else lens).tolist()]

    queries = extents(problem.q_len, tensors.q_lens, tensors.cu_seqlens_q)
    keys = extents(problem.kv_len, tensors.kv_lens, tensors.cu_seqlens_kv)
    return list(zip(*queries, *keys, strict=True))
