"""Gets a `MaskProgram` into a compiled graph.

Dynamo can't follow a `Recording`. So it traces a draft, which calls `mask_mod` on plain tensors and
has no program, and installs its guards. The compiler behind it then runs the draft's graph under a
recording, and sees only the op with its program.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_ops.masks.sparse.block_masks import PENDING, Blocks, sparse_from_blocks, split
from attnfuse_ops.masks.sparse.mask import one_boolean
from attnfuse_ops.masks.sparse.mask_program import INDICES, MaskMod
from attnfuse_ops.masks.sparse.recording import Recording, Unrecordable
from attnfuse_ops.masks.sparse.under_dynamo.torch_private import call_as_graph
from attnfuse_ops.torch_private import tree_leaves


def converted_in_graph(blocks: Blocks, mask_mod: MaskMod) -> list[Tensor]:
    def draft() -> Any:
        indices = torch.zeros(INDICES, dtype=torch.int64, device="cpu").unbind()
        return sparse_from_blocks(*blocks, PENDING, [one_boolean(mask_mod(*indices))])

    return call_as_graph(_completed, draft)


def _completed(draft: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        try:
            with _DraftRecording():
                return draft(*inputs)
        except Unrecordable as stop:
            raise stop.refusal() from stop

    return run


class _DraftRecording(Recording):
    """Answers a draft's first `unbind` with its own indices, and gives the op their program."""

    _has_begun = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unbind and not self._has_begun:
            self._has_begun = True
            return self.indices()
        if func is sparse_from_blocks and self._has_begun:
            blocks, (_, (seen,)) = split(args)
            return func(*blocks, *self.program(seen))
        if func is Tensor.__getitem__ and any(map(torch.is_tensor, tree_leaves(args[1]))):
            return self.call(func, args, {})  # A captured index has no value yet, either.
        return super().__torch_function__(func, types, args, kwargs)
