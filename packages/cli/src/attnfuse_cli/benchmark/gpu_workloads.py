"""What is timed on a GPU."""

from dataclasses import replace
from typing import Any

from attnfuse_cli.benchmark.workloads import Workload

_HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def groups(tiny: bool = False) -> list[list[Workload]]:
    """A group shares most of its compiled kernels. The most telling come first.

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
        work = Workload(batch, heads, kv_heads, length, dims[0], **features[variant])
        return replace(work, v_head_dim=dims[1], variant=variant, checked_queries=64)

    host = workload("host", (1, 2, 2, 128), (64, 64))
    every = [
        [host, replace(host, training=True)],
        [
            workload("decode", (1, 32, 8, 65536), (128, 128)),
            workload("decode", (32, 32, 8, 8192), (128, 128)),
            workload("decode", (64, 16, 16, 2048), (64, 64)),
        ],
    ]
    for variant in ("causal", "softcap", "window", "sinks", "plain"):
        is_common = variant in ("causal", "plain")
        for dims in _HEAD_DIMS if is_common else [(128, 128)]:
            heads, lengths = 2048 // dims[1], [1024, 4096, 16384] if is_common else [8192]
            forward = [workload(variant, (16384 // n, heads, heads, n), dims) for n in lengths]
            every += [forward, [replace(work, training=True) for work in forward]]
    return [group[:1] for group in every] if tiny else every
