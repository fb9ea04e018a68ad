"""Changes several tensors as one."""

from collections.abc import Sequence
from operator import setitem
from typing import Any

import torch

Write = tuple[Any, Any, Any]
"""`target[index] = value`, as (target, index, value). The value must not be a view of a target."""
Writes = list[Write]


def write_together(writes: Sequence[Write]) -> None:
    """Makes all of the writes once it has begun. With their values at hand, they need no memory."""
    if torch.compiler.is_dynamo_compiling():
        for target, index, value in writes:
            target[index] = value
        return
    done: list[None] = []
    try:
        # Python handles a signal between bytecodes, and this loop runs none.
        done.extend(map(setitem, *zip(*writes, strict=True)))
    except BaseException:  # A torch mode does run some, and can be interrupted.
        for target, index, value in writes[len(done) :]:
            target[index] = value
        raise
