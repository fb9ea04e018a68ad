"""Inlines the torch functions that Dynamo keeps as one node although they contain attention."""

import operator
from typing import Any

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from attnfuse_inductor.builder import Builder, all_or_nothing
from attnfuse_inductor.calls import TorchCall, is_plain_tensor, is_tensor, value_of
from attnfuse_inductor.modes import Mode
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.torch_private import ATTENTION_IN_CPP

_IN_PYTHON = "multi_head_attention_forward"


def is_composite(node: Node) -> bool:
    return TorchCall.of(node).name in (_IN_PYTHON, *ATTENTION_IN_CPP)


def inline_composites(modes: dict[Node, Mode]) -> None:
    """Replaces each that can be traced by its steps, and records their modes."""
    for node in [node for node in modes if TorchCall.of(node).name == _IN_PYTHON]:
        is_plain = all(map(is_plain_tensor, filter(is_tensor, node.all_input_nodes)))
        if not is_plain or any(user.target is not operator.getitem for user in node.users):
            continue
        try:
            with all_or_nothing() as created:
                outputs = _write_steps(Builder(node, created, {}))
        except Exception:  # The node stays, and is reported as left.
            continue
        modes.update(dict.fromkeys(created, modes[node]))
        for user in list(node.users):
            if (output := outputs[user.args[1]]) is not None:
                output.meta.update(user.meta)  # Later views share that value's storage.
                user.replace_all_uses_with(output)
            node.graph.erase_node(user)
        node.graph.erase_node(node)


def _write_steps(build: Builder) -> Any:
    """Traces the builder's anchor, and returns the nodes that equal its outputs."""
    node, sources = build.anchor, build.anchor.all_input_nodes

    def call(*values: Any) -> Any:
        return TorchCall.of(node).run(dict(zip(sources, values, strict=True)).__getitem__)

    with build.tracing():
        steps = make_fx(call, pre_dispatch=True)(*map(value_of, sources)).graph
    copies = dict(zip(steps.find_nodes(op="placeholder"), sources, strict=True))
    for step in steps.nodes:
        if step.op == "call_function":
            args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = build.fresh(step.target, *args, **kwargs)
    outputs: Any = map_arg(steps.output_node().args[0], copies.__getitem__)
    if value_of(outputs[0]).dtype != value_of(node)[0].dtype:
        raise Refusal("the graph sets an autocast of its own")
    return outputs
