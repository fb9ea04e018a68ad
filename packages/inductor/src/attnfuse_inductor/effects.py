"""What a graph does besides computing values: writes to memory, and changes of mode.

The fused op reads its inputs later than the code that it replaces did, and all at once. That is
only the same if nothing happens to them in between.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from attnfuse_inductor.calls import Call, is_tensor, value_of

# These change a traced value's own shape, so what the graph says of earlier nodes is then wrong.
_RESHAPES_IN_PLACE = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze"}
_RESHAPES_IN_PLACE |= {"resize", "resize_as", "as_strided", "set", "requires_grad", "detach"}
_UPDATES_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm"}
_TRANSFORMS = ("_increment_nesting", "_enter_dual_level", "_enter_inference_mode")


class Mode(NamedTuple):
    grad: bool
    autocast: bool


class Effects:
    """An analysis of a graph as it stands. It knows nothing of nodes that are added later."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(nodes)}
        self.transformed = any(word in str(node.target) for node in nodes for word in _TRANSFORMS)
        # Nothing guards against two inputs sharing memory on a later call.
        self._inputs = {_storage(x) for x in nodes if x.op in ("placeholder", "get_attr")}

        self._writes: dict[Hashable, list[Node]] = defaultdict(list)
        self._reshaped: set[Hashable] = set()
        self.mode: dict[Node, Mode] = {}
        grad = torch.is_grad_enabled()
        autocast = [any(map(torch.is_autocast_enabled, ("cpu", "cuda")))]
        for node in nodes:
            call = Call.of(node)
            for written in _written_by(call):
                self._writes[self._memory(written)].append(node)
                if call.in_place and call.spelling in _RESHAPES_IN_PLACE:
                    self._reshaped.add(self._memory(written))
            if node.target is torch._C._set_grad_enabled:
                grad = bool(node.args[0])
            elif node.target is torch.amp._enter_autocast:
                autocast.append(bool(call.arg(2, default=True)))
            elif node.target is torch.amp._exit_autocast and len(autocast) > 1:
                autocast.pop()
            self.mode[node] = Mode(grad, autocast[-1])

        self.live: set[Node] = set()
        for node in reversed(nodes):
            if not is_pure(node) or not self.live.isdisjoint(node.users):
                self.live.add(node)

    def written(self, tensor: Node, after: Node, before: Node | None = None) -> bool:
        """Whether anything may write to the tensor's memory, strictly between two nodes."""
        if not is_tensor(tensor):
            return False
        start = self.position[after]
        end = len(self.position) if before is None else self.position[before]
        memory = self._memory(tensor)
        writes = self._writes.get(memory, ())
        return self.reshaped(tensor) or any(start < self.position[x] < end for x in writes)

    def reshaped(self, tensor: Node) -> bool:
        return self._memory(tensor) in self._reshaped

    def _memory(self, tensor: Node) -> Hashable:
        storage = _storage(tensor)
        return "an input" if storage in self._inputs else storage


def is_pure(node: Node) -> bool:
    """Whether the node can go once nothing uses its value."""
    call = Call.of(node)
    if call.name == "_assert_tensor_metadata":  # Export's note to itself about a cast's input.
        return True
    return bool(call.name) and value_of(node) is not None and not _written_by(call)


def follow_in_place_results(graph: Graph) -> None:
    """After `x.add_(y)`, makes users of x use that call's result: the same tensor, as data flow."""
    seen: set[Node] = set()
    for node in graph.nodes:
        seen.add(node)
        call = Call.of(node)
        if call.in_place and is_tensor(node) and is_tensor(call.input):
            for user in [user for user in call.input.users if user not in seen]:
                if user.op != "output":  # An exported program knows its outputs by name.
                    user.replace_input_with(call.input, node)


def _storage(node: Node) -> Hashable:
    value = value_of(node)
    if is_tensor(node) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None


def _written_by(call: Call) -> list[Node]:
    node, target = call.node, call.node.target
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    if node.op == "output" or not tensors:
        return []
    if call.in_place or call.name == "setitem":
        return [call.input] if is_tensor(call.input) else tensors
    if isinstance(target, OpOverload):
        writes = target._schema.is_mutable
    elif isinstance(target, OpOverloadPacket):
        writes = any(getattr(target, name)._schema.is_mutable for name in target.overloads())
        writes = writes and not call.name
    elif call.name and inspect.isfunction(target):
        given = dict(zip(inspect.signature(target).parameters, node.args, strict=False))
        writes = any({**given, **node.kwargs}.get(flag) for flag in ("inplace", "max_norm"))
    else:
        writes = not call.name
    writes = writes or call.name in _UPDATES_STATISTICS or node.kwargs.get("out") is not None
    return tensors if writes else []
