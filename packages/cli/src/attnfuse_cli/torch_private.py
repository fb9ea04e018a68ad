"""Every private name of torch's that this package uses, and why no public one will do."""

from collections.abc import Iterator

import torch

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
