from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from attnfuse_core import Problem, Tensors

_Extents: TypeAlias = Sequence[Sequence[int]] | None

class TorchPool:
    def __init__(self, parallel_for: int, threads: int, /) -> None: ...

class Build:
    name: str
    runs_here: bool
    def forward(
        self,
        pool: TorchPool,
        problem: Problem,
        tensors: Tensors,
        extents: _Extents,
        out: Tensor,
        lse: Tensor,
        /,
    ) -> None: ...
    def backward(
        self,
        pool: TorchPool,
        problem: Problem,
        tensors: Tensors,
        extents: _Extents,
        out: Tensor,
        lse: Tensor,
        gradients: Mapping[str, Tensor | None],
        /,
    ) -> None: ...
    def saturate(self, pool: TorchPool, bfloat16: bool, steps: int, /) -> float: ...

BUILDS: list[Build]

def requested_build() -> str | None: ...
