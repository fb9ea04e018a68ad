"""A step's linear layers, which have few rows and so spend their time in reading the weights."""

import math

import torch
from torch import Tensor

# On AMD's CPUs, MKL reads such a product's weights on one thread, or copies them first. It does
# neither for a batch of products.
_IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
SPLITS_PAY = _IS_AMD and torch.backends.mkl.is_available()

_MOST_ROWS = 16
_LEAST_WEIGHTS = 2**17  # Fewer take less time than the views do.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with a share of the output's features for each of torch's threads."""
    if torch.compiler.is_dynamo_compiling() or not _gains_from_a_split(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)
    outputs, inputs = weight.shape
    rows, parts = x.numel() // inputs, math.gcd(outputs, torch.get_num_threads())
    # For each part, the same x with its rows as columns. It is one view, as each takes a while.
    columns = x.contiguous().as_strided((parts, inputs, rows), (0, 1, inputs))
    shares = weight.view(parts, -1, inputs), columns
    y = torch.bmm(*shares) if bias is None else torch.baddbmm(bias.view(parts, -1, 1), *shares)
    return (y if rows == 1 else y.view(outputs, rows).T.contiguous()).view(*x.shape[:-1], outputs)


def _gains_from_a_split(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        weight.numel() >= _LEAST_WEIGHTS
        and 0 < x.numel() <= _MOST_ROWS * x.shape[-1]
        and x.is_cpu
        and x.dtype is torch.float32
        and weight.dim() == 2
        and weight.is_contiguous()
        and torch.get_num_threads() > 1
        and (bias is None or bias.shape == weight.shape[:1])
    )
