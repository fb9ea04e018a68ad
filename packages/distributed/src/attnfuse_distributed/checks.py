"""What lets a call be checked before any communication, so that no rank is left waiting."""

from collections.abc import Iterable

from torch import Tensor

from attnfuse_core import Tensors
from attnfuse_core.layout import token_axis
from attnfuse_ops.library.autograd import any_tangent


def refuse_forward_mode(tensors: Iterable[Tensor | None]) -> None:
    if any_tangent(tensors):
        raise NotImplementedError("context-parallel attention has no forward-mode derivative")


def unsharded(tensors: Tensors, layout: str, size: int) -> Tensors:
    """The call as one process would make it. Its q, k and v take no memory."""

    def lengthened(x: Tensor) -> Tensor:
        shape = [n * size if axis == token_axis(layout) else n for axis, n in enumerate(x.shape)]
        return x.new_empty(()).expand(shape)

    q, k, v = [lengthened(x) for x in tensors[:3]]
    return tensors._replace(q=q, k=k, v=v)
