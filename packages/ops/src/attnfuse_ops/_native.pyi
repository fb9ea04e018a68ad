from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

def are_plain(tensors: tuple[Any, ...], /) -> bool: ...
def wants_gradients(tensors: tuple[Any, ...], /) -> bool: ...
def lacks_memory(x: Tensor, /) -> bool: ...

class Memo:
    def find(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], results: tuple[Any, ...], /
    ) -> Any: ...
    def keep(
        self,
        tensors: tuple[Any, ...],
        options: tuple[Any, ...],
        results: tuple[Any, ...],
        plan: Any,
        guards: Callable[[], Sequence[tuple[int, int, int]]],
        /,
    ) -> None: ...
    def clear(self) -> None: ...
    def __len__(self) -> int: ...
