"""The backend's functions. Dynamo takes a second to import, so that waits for a `score_mod`."""

import torch

from attnfuse_core import Feature, Outputs, Priority, Problem, Support, Tensors

SUPPORT = Support(
    device_types=("cuda", "cpu"),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    # No bias: FlexAttention gives zeros for a row of finfo.min, where attention averages v.
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.ALIBI,
        Feature.MASK,
        Feature.SPARSE_MASK,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.PACKED,
        Feature.PAGED,
        Feature.SCORE_MOD,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.ALIBI_GRADIENT,
        Feature.SINKS_GRADIENT,
        Feature.LSE_GRADIENT,
    },
)
_GPU_HEAD_DIMS = (16, 256)


def priority(problem: Problem) -> int:
    return Priority.GENERAL


def refusals(problem: Problem) -> list[str]:
    """Only compiled FlexAttention counts: uncompiled, it holds the whole score matrix."""
    if problem.score_mod is None:
        return ["runs only calls with a score_mod"]
    from attnfuse_flex import torch_private, translation

    dims, (least, most) = (problem.head_dim, problem.v_head_dim), _GPU_HEAD_DIMS
    sizes = (problem.batch, problem.q_heads, problem.q_len, problem.kv_len, *dims)
    on_cpu = problem.device.type == "cpu"
    rules = {
        "does not support an empty dimension": any(n == 0 for n in sizes),
        f"takes head dims from {least} to {most} on a GPU": not on_cpu
        and any(n < least or n > most for n in dims),
        "has no backward on a CPU": on_cpu and problem.training,
        "gives no lse on a CPU, which sinks need too": on_cpu and translation.needs_lse(problem),
        # Inductor's kernel there takes neither a symbolic size nor a pointwise op behind it.
        "on a CPU it compiles again for each shape, so it takes backend='flex' in eager code": (
            on_cpu and ("flex" not in problem.named_backends or torch.compiler.is_compiling())
        ),
        "has no kernel for this CPU": on_cpu and not torch_private.HAS_CPU_KERNEL,
    }
    return [reason for reason, applies in rules.items() if applies]


def kernel_name(problem: Problem) -> str:
    return "compiled FlexAttention"


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    from attnfuse_flex import translation

    assert problem.score_mod is not None, "other calls are refused"
    with torch.autocast(problem.device.type, enabled=False):
        return translation.forward(problem, tensors, problem.score_mod)
