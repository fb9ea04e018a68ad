"""A program as it is being traced, with the numbers and tensors that it reads.

None of those is written into the program, so new values or sizes leave it as it is.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core.score_program import Steps


class Untraceable(Exception):
    """Its argument names what a program can't express."""


class _Pool:
    """`score_floats` or `score_ints`: Python's numbers, and then whole tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.starts: list[int] = []  # which of the integers says where each tensor starts

    def flattened(self, device: torch.device) -> Tensor:
        if self.dtype.is_floating_point and self.numbers:
            # torch.compile keeps a float symbolic only if it goes into arithmetic with a tensor.
            one = torch.ones(1, dtype=self.dtype, device=device)
            numbers = [one * x for x in self.numbers]
        else:
            numbers = [torch.tensor(self.numbers, dtype=self.dtype, device=device)]
        return torch.cat([*numbers, *[x.reshape(-1).to(self.dtype) for x in self.tensors]])


class Trace(Steps):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.is_differentiated = device, torch.is_grad_enabled()
        self._floats, self._ints = _Pool(torch.float32), _Pool(torch.int64)

    def number(self, x: Any, is_float: bool) -> int:
        """The step that reads a Python number, which may be symbolic."""
        pool = self._floats if is_float else self._ints
        pool.numbers.append(x)
        return self._read(len(pool.numbers) - 1, is_float)

    def start_of(self, x: Tensor) -> int:
        """The step that says where a tensor's elements start."""
        pool = self._floats if x.is_floating_point() else self._ints
        for known, start in zip(pool.tensors, pool.starts, strict=True):
            if known is x:
                return self._read(start, is_float=False)
        pool.tensors.append(x)
        pool.starts.append(len(self._ints.numbers))
        return self.number(0, is_float=False)  # `pools` puts the true start there.

    def pools(self) -> tuple[Tensor, Tensor]:
        for pool in (self._floats, self._ints):
            end = len(pool.numbers)
            for x, start in zip(pool.tensors, pool.starts, strict=True):
                self._ints.numbers[start] = end
                end = end + x.numel()
        return self._floats.flattened(self.device), self._ints.flattened(self.device)

    def _read(self, place: int, is_float: bool) -> int:
        return self.add("number" if is_float else "integer", self.add("whole", literal=place))
