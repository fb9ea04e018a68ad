"""The private names of torch that this package uses, each with its reason."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Whether anything watches its forward or its backward. torch has no public way to ask."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` made it. Importing that class would import Dynamo."""
    return "_orig_mod" in module._modules
