"""Tensors with the shapes that a call will have after communication, to check it beforehand."""

from torch import Tensor

from attnfuse_core import Tensors
from attnfuse_core.layout import token_axis


def unsharded(tensors: Tensors, layout: str, size: int) -> Tensors:
    """The call as one process would make it. Its q, k and v take no memory."""
    q, k, v = (_lengthened(x, token_axis(layout), size) for x in (tensors.q, tensors.k, tensors.v))
    return tensors._replace(q=q, k=k, v=v)


def _lengthened(x: Tensor, dim: int, times: int) -> Tensor:
    shape = [n * times if axis == dim else n for axis, n in enumerate(x.shape)]
    return x.new_empty(()).expand(shape)
