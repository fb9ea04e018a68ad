"""Rules about what a tensor holds, which the host can't always see.

Python may branch on a tensor's values only where `has_values` says so. A tracer records the branch
that its example took, and then replays it for every other input.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import torch_private


def is_traced() -> bool:
    """Whether Dynamo, export, `jit.trace`, `make_fx` or a fake mode is following this thread."""
    return torch.compiler.is_compiling() or torch_private.has_tracer()


def has_values(x: Tensor) -> bool:
    """Whether x holds this one call's values. On a GPU, reading them waits for the device."""
    if is_traced() or x.is_meta or torch_private.is_fake_or_batched(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def is_readable(x: Tensor) -> bool:
    """`has_values`, with no wait for a device."""
    return x.is_cpu and has_values(x)


def require(valid: Tensor, rule: str, got: Tensor) -> Tensor:
    """Raises, or asserts on the device. In that case the caller goes on, so it gets the result."""
    valid = valid.all()
    if is_readable(valid):
        if not valid:
            raise ValueError(f"{rule}, got {got.tolist() if got.numel() <= 64 else got}")
    elif torch.compiler.is_compiling():
        torch_private.assert_async(valid, rule)
    elif torch.jit.is_tracing():
        return _scripted_assertion(rule)(valid)
    else:
        torch_private.assert_async(torch_private.all_samples(valid), rule)
    return valid


@functools.cache
def _scripted_assertion(rule: str) -> Any:
    """`jit.trace` drops `assert_async` as dead code, but keeps a call of TorchScript."""
    source = f"def check(valid):\n  assert bool(valid), {rule!r}\n  return valid\n"
    return torch.jit.CompilationUnit(source).check
