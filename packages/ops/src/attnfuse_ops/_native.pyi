from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attnfuse_core import Options, Tensors

def are_plain(tensors: tuple[Any, ...], /) -> bool: ...
def wants_gradients(tensors: tuple[Any, ...], /) -> bool: ...
def lacks_memory(x: Tensor, /) -> bool: ...

class Memo:
    def find(self, tensors: Tensors, options: Options, results: tuple[Any, ...], /) -> Any: ...
    def keep(
        self,
        tensors: Tensors,
        options: Options,
        results: tuple[Any, ...],
        plan: Any,
        guards: Callable[[], Sequence[tuple[int, int, int]]],
        /,
    ) -> None: ...
    def clear(self) -> None: ...
    def __len__(self) -> int: ...
