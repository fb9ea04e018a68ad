"""What is timed on a GPU."""

from dataclasses import replace
from typing import Any

from attnfuse_cli.benchmark.workloads import Workload

_USUAL = (128, 128)
_HEAD_DIMS = [(64, 64), _USUAL, (192, 128), (256, 256)]


def groups(tiny: bool = False) -> tuple[list[list[Workload]], list[list[Workload]]]:
    """The headline workloads, and the rest. A group shares compiled kernels.

    With `tiny`, each has one workload, of a size that a CPU runs at once.
    """

    def workload(variant: str, shape: tuple[int, int, int, int], dims: tuple[int, int]) -> Workload:
        batch, heads, kv_heads, length = (1, 2, 2, 128) if tiny else shape
        features: dict[str, dict[str, Any]] = {
            "host": {},
            "plain": {},
            "decode": {"queries": 1},
            "causal": {"causal": True},
            "softcap": {"causal": True, "softcap": 30.0},
            "window": {"causal": True, "window": length // 8},
            "sinks": {"causal": True, "sinks": True},
        }
        features["gemma"] = features["softcap"] | features["window"] | features["sinks"]
        work = Workload(batch, heads, kv_heads, length, dims[0], **features[variant])
        return replace(work, v_head_dim=dims[1], variant=variant, checked_at_a_time=256)

    def prefill(variant: str, dims: tuple[int, int], *lengths: int) -> list[list[Workload]]:
        heads = 2048 // dims[1]
        forward = [workload(variant, (16384 // n, heads, heads, n), dims) for n in lengths]
        return [forward, [replace(work, training=True) for work in forward]]

    host = workload("host", (1, 2, 2, 128), _USUAL)
    first = [
        *prefill("causal", _USUAL, 4096),
        *prefill("gemma", _USUAL, 8192),
        [workload("decode", (32, 32, 8, 8192), _USUAL)],
        [host, replace(host, training=True)],
    ]
    rest = [
        [
            workload("decode", (64, 16, 16, 2048), (64, 64)),
            workload("decode", (1, 32, 8, 65536), _USUAL),
        ],
    ]
    for variant in ("causal", "plain"):
        for dims in _HEAD_DIMS:
            rest += prefill(variant, dims, 1024, 4096, 16384)
    for variant in ("softcap", "window", "sinks"):
        rest += prefill(variant, _USUAL, 8192)
    if tiny:
        first, rest = ([group[:1] for group in some] for some in (first, rest))
    rest = [[work for work in group if [work] not in first] for group in rest]
    return first, [group for group in rest if group]
