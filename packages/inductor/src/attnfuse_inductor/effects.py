"""What a graph does besides computing values: its writes to memory.

The fused op reads its inputs later than the code that it replaces did, and all at once. That is
only the same if nothing happens to them in between.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from attnfuse_inductor.calls import TorchCall, is_plain_tensor, is_tensor, value_of
from attnfuse_inductor.modes import Mode
from attnfuse_inductor.torch_private import (
    ASSERT_METADATA,
    OpOverload,
    OpOverloadPacket,
    is_mutable,
)

# These change a traced value's own shape, so what the graph says of earlier nodes is then wrong.
_RESHAPES_IN_PLACE = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze"}
_RESHAPES_IN_PLACE |= {"resize", "resize_as", "as_strided", "set", "requires_grad", "detach"}
_UPDATES_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm"}


class Effects:
    """An analysis of a graph as it stands. It knows nothing of nodes that are added later."""

    def __init__(self, graph: Graph, modes: dict[Node, Mode]) -> None:
        nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(nodes)}
        self.mode = modes
        # Nothing guards against two inputs sharing memory on a later call.
        self._inputs = {storage_of(x) for x in nodes if x.op in ("placeholder", "get_attr")}

        self._writes: dict[Hashable, list[Node]] = defaultdict(list)
        self._reshaped: dict[Hashable, Node] = {}
        for node in nodes:
            call = TorchCall.of(node)
            for written in _written_by(call):
                self._writes[self._memory(written)].append(node)
                if call.in_place and call.spelling in _RESHAPES_IN_PLACE:
                    self._reshaped[self._memory(written)] = node

        self.live: set[Node] = set()
        for node in reversed(nodes):
            if not is_pure(node) or not self.live.isdisjoint(node.users):
                self.live.add(node)

    def written(self, tensor: Node, after: Node, before: Node | None = None) -> bool:
        """Whether anything may write to the tensor's memory, strictly between two nodes."""
        return self.first_write(tensor, after, before) is not None

    def first_write(self, tensor: Node, after: Node, before: Node | None = None) -> Node | None:
        """The first node that may write to the tensor's memory between the two, or None."""
        if not is_tensor(tensor):
            return None
        start = self.position[after]
        end = len(self.position) if before is None else self.position[before]
        writes = self._writes.get(self._memory(tensor), ())
        between = (x for x in writes if start < self.position[x] < end)
        return self.reshaped(tensor) or next(between, None)

    def reshaped(self, tensor: Node) -> Node | None:
        """A step that changes the tensor's shape in place."""
        return self._reshaped.get(self._memory(tensor))

    def same_value(self, first: Node, second: Node, until: Node) -> bool:
        """Whether two masks are equal until then: one node, or `~x` or `x == 0` written twice."""
        start = min(first, second, key=self.position.__getitem__)
        if first is second:
            return not self.written(first, first, until)
        spelled = [(node.target, node.args, node.kwargs) for node in (first, second)]
        tensors = [first, second, *first.all_input_nodes]
        return (
            TorchCall.of(first).name in ("not", "eq", "ne", "lt", "le", "gt", "ge")
            and spelled[0] == spelled[1]
            and not any(self.written(tensor, start, until) for tensor in tensors)
        )

    def _memory(self, tensor: Node) -> Hashable:
        storage = storage_of(tensor)
        return "an input" if storage in self._inputs else storage


def written_inputs(graph: Graph) -> list[bool]:
    """For each input of the graph, whether a step may write to it."""
    written = {storage_of(x) for node in graph.nodes for x in _written_by(TorchCall.of(node))}
    return [storage_of(x) in written for x in graph.nodes if x.op == "placeholder"]


def is_pure(node: Node) -> bool:
    """Whether the node can go once nothing uses its value."""
    call = TorchCall.of(node)
    if call.name == ASSERT_METADATA:  # It only checks the input of a cast, so it can go with that.
        return True
    return bool(call.name) and value_of(node) is not None and not _written_by(call)


def follow_in_place_results(graph: Graph) -> None:
    """After `x.add_(y)`, makes users of x use that call's result: the same tensor, as data flow."""
    seen: set[Node] = set()
    for node in graph.nodes:
        seen.add(node)
        call = TorchCall.of(node)
        if call.in_place and is_tensor(node) and is_tensor(call.input):
            for user in [user for user in call.input.users if user not in seen]:
                if user.op != "output":  # An exported program knows its outputs by name.
                    user.replace_input_with(call.input, node)


def storage_of(node: Node) -> Hashable:
    return StorageWeakRef(value_of(node).untyped_storage()) if is_plain_tensor(node) else None


def _written_by(call: TorchCall) -> list[Node]:
    node, target = call.node, call.node.target
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    if node.op == "output" or not tensors:
        return []
    if call.in_place or call.name == "setitem":
        return [call.input] if is_tensor(call.input) else tensors
    if isinstance(target, OpOverload):
        writes = is_mutable(target)
    elif isinstance(target, OpOverloadPacket):
        writes = any(is_mutable(getattr(target, name)) for name in target.overloads())
        writes = writes and not call.name
    elif call.name and inspect.isfunction(target):
        given = dict(zip(inspect.signature(target).parameters, node.args, strict=False))
        writes = any({**given, **node.kwargs}.get(flag) for flag in ("inplace", "max_norm"))
    else:
        writes = not call.name
    writes = writes or call.name in _UPDATES_STATISTICS or node.kwargs.get("out") is not None
    return tensors if writes else []
