from collections.abc import Mapping

from torch import Tensor

from attnfuse_core import Problem, Tensors

class Build:
    name: str
    runs_here: bool
    def saturate(self, bfloat16: bool, steps: int, /) -> float: ...

BUILDS: list[Build]
OPERATIONS: list[str]

def current_build() -> Build: ...
def forward(
    problem: Problem, tensors: Tensors, programs: tuple[bytes, bytes] | None = None, /
) -> tuple[Tensor, Tensor]: ...
def backward(
    problem: Problem,
    tensors: Tensors,
    programs: tuple[bytes, bytes] | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    sums: Mapping[str, Tensor],
    /,
) -> tuple[Tensor, Tensor, Tensor]: ...
def tangents(
    problem: Problem, tensors: Tensors, along: Tensors, /
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
