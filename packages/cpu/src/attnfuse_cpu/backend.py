"""The backend's functions: what the kernel takes, and how a call reaches it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Feature, Gradients, Outputs, Priority, Problem, Support, Tensors, Trait
from attnfuse_core.bookkeeping import StepKernel
from attnfuse_core.call import argument_of
from attnfuse_core.score_analysis import trained_tensors
from attnfuse_cpu import _native, programs
from attnfuse_cpu.builds import current_instruction_set

SUPPORT = Support(
    device_types=("cpu",),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    max_head_dim=576,
    traits={Trait.ACCEPTS_GLOBAL_LSE, Trait.ANY_MEMORY_ORDER, Trait.DEFINED_DROPOUT},
    checked_on=("cpu",),
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.BIAS,
        Feature.ALIBI,
        Feature.MASK,
        Feature.SPARSE_MASK,
        Feature.RESET,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.LEFT_PADDING,
        Feature.BATCH_INVARIANCE,
        Feature.PACKED,
        Feature.PAGED,
        Feature.DROPOUT,
        Feature.SCORE_PROGRAM,
        Feature.QUANTIZED_KV,
        Feature.CENTERED_KEYS,
        Feature.NARROW_KV,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.BIAS_GRADIENT,
        Feature.ALIBI_GRADIENT,
        Feature.SINKS_GRADIENT,
        Feature.CAPTURED_GRADIENT,
        Feature.LSE_GRADIENT,
    },
)
# C++ reads these without their strides.
_ARRAYS = ("sparse_runs", "score_floats", "score_ints")
_MOST_SUMS = 2**25


def priority(problem: Problem) -> int:
    return Priority.TUNED


def kernel_name(problem: Problem) -> str:
    return current_instruction_set()


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    if problem.left is not None and (table := tensors.page_table) is not None:
        # It may hold -1 behind the window. A tile can start there, and hides what it finds.
        tensors = tensors._replace(page_table=table.clamp(min=0))
    lowered = None if (text := problem.score_program) is None else programs.for_forward(text)
    return Outputs(*_native.forward(problem, _readable(tensors), lowered))


def bind(problem: Problem, tensors: Tensors) -> Callable[[Problem, Tensors], Any] | None:
    """The kernel itself, for calls whose tensors `forward` would pass on as they are."""
    is_as_given = _readable(tensors) is tensors and tensors.page_table is None
    return _native.forward if is_as_given and problem.score_program is None else None


def bind_step(problem: Problem, tensors: Tensors, limit: int, renumbers: bool) -> StepKernel:
    lowered = None if (text := problem.score_program) is None else programs.for_forward(text)
    step = functools.partial(_native.step, lowered, problem, limit, renumbers)
    if _readable(tensors) is tensors:
        return step
    return lambda cache, slots, new, promised: step(cache, slots, _readable(new), promised)


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    others, sums, lowered = {}, {}, None
    for name in problem.gradients:
        if name not in ("q", "k", "v"):
            others[name] = tensors.differentiable()[name]
    if (text := problem.score_program) is not None:
        scattered = trained_tensors(problem.gradients)
        lowered = programs.for_backward(text, tuple(scattered.values()))
        sums = _copies_of_sums({name: others[name] for name in scattered})
    for name, x in others.items():
        if name not in sums:
            sums[name] = _zeros_for(name, x, outputs.lse)
    q, k, v = _native.backward(
        problem, _readable(tensors), lowered, *outputs, grad_out, grad_lse, sums
    )
    gradients = {"q": q, "k": k, "v": v}
    for name, x in others.items():
        total = sums.pop(name)
        if argument_of(name) in ("score_floats", "captured"):
            total = total.sum(dim=0)
        elif _is_summed_by_query(name, x):
            axes = 2 if name in ("alibi", "sinks") else 0  # Those have none for queries or keys.
            total = _by_sequence(total, tensors.cu_seqlens_q, (*x.shape, *[1] * axes))
        gradients[name] = total.reshape(x.shape).to(x.dtype)
    return gradients


def tangents(
    problem: Problem, tensors: Tensors, given: dict[str, Tensor]
) -> tuple[Outputs, Outputs] | None:
    if problem.score_program is not None or tensors.k_scale is not None:
        return None
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    along = {
        name: given.get(name, zero if argument_of(name) == "biases" else None)
        for name in tensors.differentiable()
    }
    tangent = tensors.replaced(along if problem.reset_after is not None else along | {"mask": None})
    found = _native.tangents(problem, _readable(tensors), _readable(tangent))
    return Outputs(*found[:2]), Outputs(*found[2:])


def _is_summed_by_query(name: str, x: Tensor) -> bool:
    """Tasks take turns at each block of keys, so they must not share a sum that spans all keys."""
    return name in ("alibi", "sinks") or x.shape[-1:] in ((), (1,))


def _copies_of_sums(trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """For a program's tensors. A task adds to a copy that no other is using, or waits for it."""
    elements = max(sum(x.numel() for x in trained.values()), 1)
    copies = max(min(2 * torch.get_num_threads(), _MOST_SUMS // elements), 1)
    return {n: x.new_zeros(copies, x.numel(), dtype=torch.float64) for n, x in trained.items()}


def _zeros_for(name: str, x: Tensor, lse: Tensor) -> Tensor:
    if not _is_summed_by_query(name, x):
        return lse.new_zeros(x.shape)
    return lse.new_zeros(lse.shape if name in ("alibi", "sinks") else (*lse.shape, 1))


def _by_sequence(shares: Tensor, offsets: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """Sums each query's share, laid out like lse, to a shape that broadcasts to [B, Hq, Sq, 1]."""
    batch, heads, queries, _ = (1, 1, 1, 1, *shape)[-4:]
    if offsets is None:
        return shares.view(*shares.shape[:3], 1).sum_to_size(batch, heads, queries, 1)
    tokens = torch.arange(int(offsets[-1]))
    owners = torch.searchsorted(offsets.contiguous(), tokens, right=True) - 1
    places = (owners if batch > 1 else 0 * owners) * queries
    places += tokens - offsets[owners] if queries > 1 else 0
    # In float64, as `index_add_` sums in one long chain.
    shares = shares.flatten(1)[:, : len(tokens)].double().sum_to_size(heads, len(tokens))
    total = shares.new_zeros(heads, batch * queries).index_add_(1, places, shares)
    return total.view(heads, batch, queries).transpose(0, 1).contiguous()


def _readable(tensors: Tensors) -> Tensors:
    """Gives the small tensors the dtype and the strides that C++ reads."""
    if tensors.sparse_runs is not tensors.score_ints:  # Unless both are None.
        arrays = {name: getattr(tensors, name) for name in _ARRAYS}
        tensors = tensors._replace(
            **{n: x.contiguous() for n, x in arrays.items() if x is not None}
        )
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
