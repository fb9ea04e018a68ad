from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.store import Store

class Build:
    name: str
    runs_here: bool
    def saturate(self, bfloat16: bool, steps: int, /) -> float: ...

BUILDS: list[Build]
OPERATIONS: list[str]

def current_build() -> Build: ...
def retire_builds(count: int, /) -> None: ...
def forward(
    problem: Problem, tensors: Tensors, programs: tuple[bytes, bytes] | None = None, /
) -> tuple[Tensor, Tensor]: ...
def step(
    programs: tuple[bytes, bytes] | None,
    problem: Problem,
    limit: int,
    renumbers: bool,
    cache: Store,
    slots: Tensor | None,
    new: Tensors,
    promised: list[int] | None,
    /,
) -> Any: ...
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
