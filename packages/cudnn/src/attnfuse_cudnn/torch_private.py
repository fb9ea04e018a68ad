"""Every private name of torch's that this package uses, and why no public one will do."""

import torch
from torch import Tensor


def current_stream(x: Tensor) -> int:
    """The `cudaStream_t` that torch would launch work on x in, or 0 off the GPU.

    `torch.cuda.current_stream` builds a Python object around it, which every call would pay for.
    """
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0
