"""Tensors as the kernel sees them: an address, a dtype code and four strides in bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor

View = tuple[int, int, Sequence[int]]

# The values of `DType` in abi.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3}


def view(tensor: Tensor, axes: str) -> View:
    """Puts the tensor's `axes` in the order "bhsd". Those that are missing or of size 1 broadcast.

    A tensor with fewer dimensions than `axes` has the last of them, as in broadcasting.
    """
    itemsize = tensor.element_size()
    found = zip(reversed(axes), reversed(tensor.shape), reversed(tensor.stride()), strict=False)
    strides = {axis: stride * itemsize for axis, size, stride in found if size != 1}
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], [strides.get(axis, 0) for axis in "bhsd"]
