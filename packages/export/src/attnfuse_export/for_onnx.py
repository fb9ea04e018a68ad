"""Adapts a call to the operators that ONNX has."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_core.sparse import dense_mask, shape_of


def adapted(tensors: Tensors, options: Options) -> Tensors:
    if options.dropout:
        raise UnsupportedError(
            f"ONNX can't draw attnfuse's dropout mask, got dropout={options.dropout}: "
            "export the model in eval mode"
        )
    queries, keys, runs = tensors.sparse_queries, tensors.sparse_keys, tensors.sparse_runs
    if queries is None or keys is None or runs is None:
        return tensors
    seen = dense_mask(queries, runs, shape_of(queries, keys)[3], search=_bisect)
    tensors = tensors._replace(sparse_queries=None, sparse_keys=None, sparse_runs=None)
    if tensors.mask is None:
        return tensors._replace(mask=seen)
    hiding = tensors.q.new_zeros((), dtype=torch.float32).where(seen, -torch.inf)
    return tensors._replace(biases=[*tensors.biases, hiding])


class ExactLogarithms(TorchFunctionMode):
    """Takes log2 and log10 in float64: ONNX has only ln, and in float32 log2(8192) is below 13."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (base := {torch.log2: 2, torch.log10: 10}.get(function)) is None:
            return function(*args, **(kwargs or {}))
        (x,) = args
        # The exporter would round a Python number to float32.
        log_of_base = torch.tensor(math.log(base), dtype=torch.float64, device=x.device)
        return (x.double().log() / log_of_base).to(x.dtype)


def _bisect(rising: Tensor, values: Tensor) -> Tensor:
    """How many of `rising` are at most each value. ONNX has no `searchsorted`."""
    size, count = rising.shape[0], torch.zeros_like(values)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        more = count + 2**bit
        count = more.where((more <= size) & (rising[more.clamp(max=size) - 1] <= values), count)
    return count
