"""The backend's functions: what the kernel takes, and how a call reaches it."""

import torch
from torch import Tensor

from attnfuse_core import Feature, Gradients, Outputs, Priority, Problem, Support, Tensors, Trait
from attnfuse_cpu import _native
from attnfuse_cpu.builds import current_instruction_set

SUPPORT = Support(
    device_types=("cpu",),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    max_head_dim=576,
    traits={Trait.HEEDS_PARTIAL},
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


def priority(problem: Problem) -> int:
    return Priority.TUNED


def kernel_name(problem: Problem) -> str:
    return current_instruction_set()


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    return Outputs(*_native.forward(problem, _readable(tensors), _has_padding_rows(problem)))


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    q, inputs = tensors.q, tensors.differentiable()
    sums = {"q": q.new_zeros(q.shape) if _has_padding_rows(problem) else q.new_empty(q.shape)}
    for name in {"k", "v", *problem.gradients} - {"q"}:
        sums[name] = q.new_zeros(_shape_of_sum(problem, name, inputs[name]), dtype=torch.float32)

    incoming = {"out": grad_out, "lse": grad_lse}
    _native.backward(problem, _readable(tensors), *outputs, sums | incoming)

    for name in sums.keys() & {"alibi", "sinks"}:
        sums[name] = sums[name].sum(dim=-1)
    return {name: _like(inputs[name], sums.pop(name)) for name in problem.gradients}


def _like(x: Tensor, total: Tensor) -> Tensor:
    """torch takes microseconds to find that it has nothing to sum or to cast."""
    total = total if total.shape == x.shape else total.sum_to_size(x.shape)
    return total if total.dtype == x.dtype else total.to(x.dtype)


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
