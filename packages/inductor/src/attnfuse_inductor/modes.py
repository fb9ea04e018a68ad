"""The context in which each node runs: grad mode, autocast, and torch.func transforms."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from attnfuse_inductor import torch_private

_CONTEXT_ENDS = (
    *torch_private.EXIT_TRANSFORM,
    torch_private.EXIT_AUTOCAST,
    torch_private.EXIT_INFERENCE_MODE,
)


class Mode(NamedTuple):
    grad: bool
    autocast: frozenset[str]  # device types
    transformed: bool = False

    def with_autocast(self, device_type: object, enabled: object) -> "Mode":
        others = self.autocast - {device_type}
        return self._replace(autocast=others | {str(device_type)} if enabled else others)


def graphs_with_modes(root: GraphModule) -> Iterator[tuple[GraphModule, dict[Node, Mode]]]:
    """Each graph, with the mode of each node. Checkpointed regions and branches are submodules."""
    devices = frozenset(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    outside = Mode(torch.is_grad_enabled(), devices)
    inherited: dict[GraphModule, Mode] = {}
    for module in root.modules():
        if not isinstance(module, GraphModule):
            continue
        modes = _replay(module, inherited.get(module, outside))
        for attribute in module.graph.find_nodes(op="get_attr"):
            for caller in attribute.users:
                mode = modes[caller]
                if _name(caller) == "wrap_with_autocast":  # Export's form of the context.
                    mode = mode.with_autocast(caller.args[0], caller.args[2])
                if isinstance(body := getattr(module, attribute.target, None), GraphModule):
                    inherited[body] = mode
        yield module, modes


def _replay(module: GraphModule, start: Mode) -> dict[Node, Mode]:
    modes, stack = {}, [start]
    for node in module.graph.nodes:
        name, mode = _name(node), stack[-1]
        if name == torch_private.SET_GRAD_ENABLED:
            stack[-1] = mode._replace(grad=bool(node.args[0]))
        elif name == torch_private.ENTER_INFERENCE_MODE:
            stack.append(mode._replace(grad=not node.args[0]))
        elif name == torch_private.ENTER_AUTOCAST:
            stack.append(mode.with_autocast(node.args[0], all(node.args[2:3])))
        elif name.endswith(torch_private.ENTER_TRANSFORM):
            stack.append(mode._replace(transformed=True))
        elif name.endswith(_CONTEXT_ENDS) and len(stack) > 1:
            stack.pop()
            if name != torch_private.EXIT_INFERENCE_MODE:  # Only that one restores the grad mode.
                stack[-1] = stack[-1]._replace(grad=mode.grad)
        modes[node] = stack[-1]
    return modes


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""
