"""Loads a fixture and runs it, in the same way when it is written and ever after."""

from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import attnfuse  # noqa: F401  (registers the ops)

FOLDER = Path("tests/compatibility/fixtures")


def load(name):
    return torch.export.load(FOLDER / f"{name}.pt2").module()


def replay(module, inputs):
    """The module's outputs, the gradients that reach its inputs and parameters, and its state."""
    inputs = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    torch.manual_seed(0)
    outputs = pytree.tree_leaves(module(**inputs))
    if losses := [
        (x.flatten() @ torch.arange(x.numel()).cos()) for x in outputs if x.requires_grad
    ]:
        sum(losses).backward()
    leaves = inputs | dict(module.named_parameters())
    return {
        "outputs": [x.detach() for x in outputs],
        "gradients": {name: x.grad for name, x in leaves.items() if x.grad is not None},
        "state": dict(module.state_dict()),
    }
