"""Adapts a call to the operators that ONNX has."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OnnxOperators(TorchFunctionMode):
    """While this is on, torch's functions that ONNX lacks are spelled out in those that it has."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.searchsorted and kwargs == {"right": True}:
            return _bisect(*args)
        if (base := {torch.log2: 2, torch.log10: 10}.get(function)) is not None:
            return _logarithm(base, *args)
        return function(*args, **(kwargs or {}))


def _logarithm(base: int, x: Tensor) -> Tensor:
    """In float64: ONNX has only ln, and in float32 log2(8192) would come out below 13."""
    # The exporter would round a Python number to float32.
    log_of_base = torch.tensor(math.log(base), dtype=torch.float64, device=x.device)
    return (x.double().log() / log_of_base).to(x.dtype)


def _bisect(rising: Tensor, values: Tensor) -> Tensor:
    """How many of `rising` are at most each value."""
    size, count = rising.shape[0], torch.zeros_like(values)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        more = count + 2**bit
        count = more.where((more <= size) & (rising[more.clamp(max=size) - 1] <= values), count)
    return count
