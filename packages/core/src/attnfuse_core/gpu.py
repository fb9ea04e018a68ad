"""The facts about an NVIDIA GPU that decide which kernels it can run."""

import functools
import warnings
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    """Plain data, so that selection can also be asked about a GPU that is not here."""

    arch: int  # 90 for sm90
    cudnn: int | None  # 91100 for 9.11.0
    present: bool = True


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None unless the device is an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError as error:  # torch disowns the library that it found. Others need none.
        warnings.warn(f"attnfuse will not use cuDNN: {error}", stacklevel=2)
        cudnn = None
    return Gpu(10 * major + minor, cudnn)
