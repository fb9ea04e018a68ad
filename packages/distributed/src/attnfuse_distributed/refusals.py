"""The derivatives that don't pass through collectives."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from attnfuse_ops.library.autograd import any_tangent


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("context-parallel attention has no second derivative")


def refuse_forward_mode(tensors: Iterable[Tensor | None]) -> None:
    if any_tangent(tensors):
        raise NotImplementedError("context-parallel attention has no forward-mode derivative")
