"""The private names of torch that this package uses, each with its reason."""

from collections.abc import Callable
from typing import Any

from torch import nn


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """All that watches its forward or its backward. torch has no public way to ask."""
    return [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *module._backward_hooks.values(),
        *module._backward_pre_hooks.values(),
    ]


def has_hooks(module: nn.Module) -> bool:
    return bool(hooks_of(module))


def has_global_hooks() -> bool:
    """Whether a hook watches every module. That has no public test either."""
    return bool(nn.modules.module._has_any_global_hook())


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` made it. Importing that class would import Dynamo."""
    return "_orig_mod" in module._modules
