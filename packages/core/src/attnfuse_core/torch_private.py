"""The private names of torch that this package needs, each with its reason."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def assert_async(valid: Tensor, message: str) -> None:
    """No public assertion runs on the device. Each would make the host wait for it."""
    torch._assert_async(valid, message)


def has_tracer() -> bool:
    """Whether `jit.trace`, `make_fx` or a fake mode is on. Only the first has a public test."""
    if torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (_PROXY, _FAKE)
    )


def is_fake_or_batched(x: Tensor) -> bool:
    """Nothing public tells a fake tensor, or the samples of a `vmap`, from a plain tensor."""
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            return True
        x = _functorch.get_unwrapped(x)
    return type(x) is not Tensor and is_fake(x)


def all_samples(valid: Tensor) -> Tensor:
    """Whether a 0-dim tensor is True in each sample of any `vmap`, which can't map an assertion."""
    while _functorch.is_functorch_wrapped_tensor(valid):
        valid = _functorch.get_unwrapped(valid)
    return valid.all() if valid.dim() else valid


# Turns autocast off on every device. The public one takes a single device, and refuses `meta`.
no_autocast = torch._C._DisableAutocast
