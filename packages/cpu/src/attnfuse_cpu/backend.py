"""The backend's functions: what the kernel takes, and how a call reaches it."""

import torch
from torch import Tensor

from attnfuse_core import Feature, Gradients, Outputs, Problem, Support, Tensors, empty_outputs
from attnfuse_cpu.builds import current_build, current_instruction_set, current_pool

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
        Feature.RESET,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.PACKED,
        Feature.PAGED,
        Feature.DROPOUT,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.BIAS_GRADIENT,
        Feature.ALIBI_GRADIENT,
        Feature.SINKS_GRADIENT,
        Feature.LSE_GRADIENT,
    },
)


def refusals(problem: Problem) -> list[str]:
    return _SUPPORT.refusals(problem)


def kernel_name(problem: Problem) -> str:
    return current_instruction_set()


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    out, lse = outputs = empty_outputs(tensors, problem.layout)
    extents = _extents(problem, tensors)
    if extents is not None and _has_padding_rows(problem):
        out.zero_()
        lse.fill_(-torch.inf)
    current_build().forward(current_pool(), problem, _readable(tensors), extents, out, lse)
    return outputs


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    q, inputs = tensors.q, tensors.differentiable()
    sums = {"q": q.new_zeros(q.shape) if _has_padding_rows(problem) else q.new_empty(q.shape)}
    for name in {"k", "v", *problem.gradients} - {"q"}:
        sums[name] = q.new_zeros(_shape_of_sum(problem, name, inputs[name]), dtype=torch.float32)

    extents, incoming = _extents(problem, tensors), {"out": grad_out, "lse": grad_lse}
    current_build().backward(
        current_pool(), problem, _readable(tensors), extents, *outputs, sums | incoming
    )

    for name in sums.keys() & {"alibi", "sinks"}:
        sums[name] = sums[name].sum(dim=-1)
    return {
        name: sums.pop(name).sum_to_size(inputs[name].shape).to(inputs[name].dtype)
        for name in problem.gradients
    }


def _shape_of_sum(problem: Problem, name: str, x: Tensor) -> tuple[int, ...]:
    """Tasks take turns at each block of keys, so they must not share a sum that spans all keys."""
    per_query = (problem.batch, problem.q_heads, problem.q_len)
    if name in ("alibi", "sinks"):
        return per_query
    spans_keys = name.startswith("bias") and x.shape[-1:] in ((), (1,))
    return (*per_query, 1) if spans_keys else x.shape


def _has_padding_rows(problem: Problem) -> bool:
    """The kernel writes only real rows."""
    return problem.has_q_lens or problem.layout == "thd"


def _readable(tensors: Tensors) -> Tensors:
    """Casts the small tensors, whose dtype is the caller's choice, to the one that C++ reads."""
    if tensors.alibi is tensors.sinks is tensors.page_table is None:
        return tensors
    for name, dtype in (
        ("alibi", torch.float32),
        ("sinks", torch.float32),
        ("page_table", torch.int64),
    ):
        if (x := getattr(tensors, name)) is not None and x.dtype != dtype:
            tensors = tensors._replace(**{name: x.to(dtype)})
    return tensors


def _extents(problem: Problem, tensors: Tensors) -> list[tuple[int, int, int, int]] | None:
    """For each sequence, where its queries start and how many there are, then the same for keys."""
    if not problem.uneven:
        return None

    def of_side(longest: int, lens: Tensor | None, offsets: Tensor | None) -> list[list[int]]:
        if offsets is None:
            return [
                [0] * problem.batch,
                [longest] * problem.batch if lens is None else lens.tolist(),
            ]
        return [offsets[:-1].tolist(), (offsets.diff() if lens is None else lens).tolist()]

    queries = of_side(problem.q_len, tensors.q_lens, tensors.cu_seqlens_q)
    keys = of_side(problem.kv_len, tensors.kv_lens, tensors.cu_seqlens_kv)
    return list(zip(*queries, *keys, strict=True))
