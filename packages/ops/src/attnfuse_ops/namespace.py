"""The `attnfuse::` namespace, in which each layer defines its ops.

Its library restores the arguments that an AOTInductor package garbles on the way to a kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Before 2.12, torch reads a stored dtype's number in another numbering. This is the way back.
_STORED_DTYPES = {
    torch.float32: torch.float16,
    torch.float64: torch.float32,
    torch.complex32: torch.float64,
    torch.quint8: torch.bfloat16,
}
_MISREADS_DTYPES = torch.__version__ < "2.12"


class AotiLibrary(torch.library.Library):
    """A library whose kernels get the same arguments from a package as from any other caller."""

    def __init__(self, namespace: str, kind: str) -> None:
        super().__init__(namespace, kind)  # type: ignore[no-untyped-call]
        self._lists: dict[str, list[int]] = {}  # where each op takes a list

    def define(self, schema: str, *rest: Any, **options: Any) -> Any:
        name, _, arguments = schema.partition(" -> ")[0].partition("(")
        self._lists[name] = [n for n, each in enumerate(arguments.split(",")) if "[] " in each]
        return super().define(schema, *rest, **options)  # type: ignore[no-untyped-call]

    def impl(self, op_name: Any, fn: Callable[..., Any], *rest: Any, **options: Any) -> None:
        name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
        if self._lists[name] and fn is not torch.library.fallthrough_kernel:
            fn = _restoring(fn, self._lists[name])
        super().impl(op_name, fn, *rest, **options)  # type: ignore[no-untyped-call]


LIBRARY = AotiLibrary("attnfuse", "DEF")


def define(name: str, arguments: str, results: str) -> Any:
    LIBRARY.define(f"{name}({arguments}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    return getattr(torch.ops.attnfuse, name).default


def _restoring(kernel: Callable[..., Any], lists: list[int]) -> Callable[..., Any]:
    """A package passes an empty list as None. No other caller can, so that also gives it away."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **settings: Any) -> Any:
        if empty := [n for n in lists if n < len(inputs) and inputs[n] is None]:
            inputs = tuple([] if n in empty else x for n, x in enumerate(inputs))
            if _MISREADS_DTYPES:
                settings = {name: _STORED_DTYPES.get(x, x) for name, x in settings.items()}
        return kernel(*inputs, **settings)

    return run
