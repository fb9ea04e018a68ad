"""The private names of torch that this package needs, each with its reason."""

import contextlib
from collections.abc import Iterator

import torch

_aten = torch.ops.aten

# torch's public function picks its own kernel, returns no lse, and has no backward to call.
cpu_flash = _aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
flash = _aten._scaled_dot_product_flash_attention.default
flash_backward = _aten._scaled_dot_product_flash_attention_backward.default
efficient = _aten._scaled_dot_product_efficient_attention.default
efficient_backward = _aten._scaled_dot_product_efficient_attention_backward.default


@contextlib.contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """`enable_grad` is not enough there, as the dispatcher has been told to skip autograd."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield
