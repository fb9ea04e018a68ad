from collections.abc import Sequence
from typing import TypeAlias

from attnfuse_core import Problem

_View: TypeAlias = tuple[int, int, Sequence[int]]

class TorchPool:
    def __init__(self, parallel_for: int, threads: int, /) -> None: ...

class Build:
    name: str
    runs_here: bool
    def forward(
        self,
        pool: TorchPool,
        problem: Problem,
        sequences: Sequence[Sequence[int]],
        views: dict[str, _View | None],
        biases: Sequence[_View],
        seed: int,
        /,
    ) -> None: ...
    def saturate(self, pool: TorchPool, dtype: int, steps: int, /) -> float: ...

BUILDS: list[Build]
