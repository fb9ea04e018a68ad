"""What a call needs before ONNX's operators can say it."""

import torch
from torch import Tensor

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


def _bisect(rising: Tensor, values: Tensor) -> Tensor:
    """How many of `rising` are at most each value. ONNX has no `searchsorted`."""
    size, count = rising.shape[0], torch.zeros_like(values)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        more = count + 2**bit
        count = more.where((more <= size) & (rising[more.clamp(max=size) - 1] <= values), count)
    return count
