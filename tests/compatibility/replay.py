"""Saves, loads and runs a fixture, in the same way when it is written and ever after."""

from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from tests.compatibility import programs

FOLDER = Path("tests/compatibility/fixtures")


def _with_state(state):
    module = programs.learnable_module()
    module.load_state_dict(state)
    return module


# How what `torch.save` stored becomes a module. The other fixtures are exported programs.
MODULES = {
    "softmax_offset": _with_state,
    "pickled": programs.Resumed,
    "early_holder": lambda module: module,
    "holder": lambda module: module,
    "saved_caches": programs.with_saved_caches,
    "saved_centers": lambda saved: programs.with_saved_caches(saved, programs.Centered),
}


def save(name, saved):
    if name in MODULES:
        torch.save(saved, FOLDER / f"{name}.pt")
        return
    for node in saved.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(saved, FOLDER / f"{name}.pt2")


def load(name):
    if name not in MODULES:
        return torch.export.load(FOLDER / f"{name}.pt2").module()
    return MODULES[name](torch.load(FOLDER / f"{name}.pt", weights_only=False))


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
