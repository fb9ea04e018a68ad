"""The private names of torch that this package needs, each with its reason."""

import torch
from torch import Tensor


def assert_async(valid: Tensor, message: str) -> None:
    """No public assertion runs on the device. Each would make the host wait for it."""
    torch._assert_async(valid, message)


# Turns autocast off on every device. The public one takes a single device, and refuses `meta`.
no_autocast = torch._C._DisableAutocast
