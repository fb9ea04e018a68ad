"""A program as it is being traced, with the numbers and tensors that it reads.

None of those is written into the program, so new values or sizes leave it as it is.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core.score_program import Steps
from attnfuse_ops.masks.tracing.unrolling import unrolled
from attnfuse_ops.runtime.memo import is_watched


class Untraceable(Exception):
    """Its argument names what a program can't express."""


class Trace(Steps):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.is_differentiated = device, torch.is_grad_enabled()
        self.obstacle: str | None = None
        self._floats: list[Any] = []
        self._ints: list[Any] = []
        self._captured: list[Tensor] = []

    def stop(self, obstacle: str) -> Untraceable:
        """The exception to raise. Its cause is noted too, as the traced function may catch it."""
        self.obstacle = self.obstacle or obstacle
        return Untraceable(obstacle)

    def number(self, x: Any, is_float: bool) -> int:
        """The step that reads a Python number, which may be symbolic."""
        pool = self._floats if is_float else self._ints
        pool.append(x)
        place = self.add("whole", literal=len(pool) - 1)
        return self.add("number" if is_float else "integer", place)

    def tensor(self, x: Tensor) -> int:
        """The step that names a captured tensor."""
        for index, known in enumerate(self._captured):
            if known is x:
                return self.add("tensor", literal=index)
        self._captured.append(x.clone() if self._needs_copy(x) else x)
        return self.add("tensor", literal=len(self._captured) - 1)

    def text(self) -> str:
        text = unrolled(tuple([(x.name, x.operands, x.literal) for x in self.steps]))
        return "".join([text])  # Dynamo can't guard on the type of a constant result itself.

    def arguments(self) -> dict[str, Any]:
        """What the program reads, as fields of `Tensors`."""
        ints = torch.tensor(self._ints, dtype=torch.int64, device=self.device)
        if torch.compiler.is_compiling() or is_watched():
            # The dispatcher doesn't look inside an optional list. This shows it a `vmap` there.
            ints = sum([x.new_zeros((), dtype=torch.int64) for x in self._captured], ints)
        floats, captured = self._float_tensor(), self._captured or None
        return {"score_floats": floats, "score_ints": ints, "captured": captured}

    def _needs_copy(self, x: Tensor) -> bool:
        if x.dim() == 0:  # It is often a counter, which changes before backward reads it again.
            return True
        return not torch.compiler.is_compiling() and (
            (self.is_differentiated and x.is_inference())  # Autograd can't save it.
            # The memory of these two may not hold their values.
            or x.is_neg()
            or type(x) not in (Tensor, torch.nn.Parameter)
        )

    def _float_tensor(self) -> Tensor:
        if not (self._floats and torch.compiler.is_compiling()):
            return torch.tensor(self._floats, dtype=torch.float32, device=self.device)
        # torch.compile keeps a float symbolic only if it goes into arithmetic with a tensor.
        one = torch.ones(1, dtype=torch.float32, device=self.device)
        return torch.cat([one * x for x in self._floats])
