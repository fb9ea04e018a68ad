"""Every private name of torch's that this package uses, and why no public one will do."""

import time
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A profile shows which kernel SDPA chose only by the name of the private op that it called.
_SDPA_KERNEL = "aten::_scaled_dot_product_"


def fused_sdpa_kernels(profile: torch.profiler.profile) -> Iterator[str]:
    """The kernel of each fused SDPA call in a profile, such as "flash_attention_for_cpu"."""
    for event in profile.events():
        if event.name.startswith(_SDPA_KERNEL) and "math" not in event.name:
            yield event.name.removeprefix(_SDPA_KERNEL)


def stall_gpu(cycles: int) -> None:
    """Keeps the current stream busy. Any public way would heat the chip or change its caches."""
    torch.cuda._sleep(cycles)


class Stopwatch(TorchDispatchMode):
    """Adds up the time in some of ATen's ops, in backward too. Its base has no public name."""

    def __init__(self, ops: Collection[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops, self.seconds = ops, 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in self.ops:
            self.seconds += time.perf_counter() - start
        return result
