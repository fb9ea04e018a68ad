"""The private names of torch that this package needs, each with its reason."""

import contextlib
from collections.abc import Iterator

import torch

# `run_decompositions` retraces a program under this mode, so a rule for it sees each op, even one
# that mutates. Its public table would not do: the ONNX exporter takes none from its caller, and
# an entry in the global one would also change what fake tensors and Inductor do with the op.
from torch._subclasses.functional_tensor import FunctionalTensorMode as RetracingMode

__all__ = ["RetracingMode"]


@contextlib.contextmanager
def vmap_in_a_rule() -> Iterator[None]:
    """The dispatcher disables vmap inside a mode's rules, and nothing public enables it again."""
    with contextlib.ExitStack() as stack:
        for name, key in torch._C.DispatchKey.__members__.items():
            if name.startswith("FuncTorch"):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
