"""The shapes and the backend that a site's report gives. Symbolic sizes are as in the trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from attnfuse_core import Options, Problem, Tensors, UnsupportedError, gpu_of
from attnfuse_inductor.attention import Match
from attnfuse_inductor.calls import example, is_tensor, shape_of, traced_size, value_of
from attnfuse_inductor.sites import Shapes
from attnfuse_ops import explain_problem


def shapes_of(site: Match) -> Shapes:
    """q, k and v as [batch, heads, tokens, head dim]."""
    return tuple(tuple(map(traced_size, shape)) for shape in site.shapes())


def shapes_as_written(nodes: list[Any]) -> Shapes:
    return tuple(
        tuple(map(traced_size, shape_of(x)))
        for x in nodes
        if is_tensor(x) and not value_of(x).is_nested
    )


def backend_of(op: Node, wants_gradient: Callable[[Node], bool]) -> str | None:
    """The backend that would run the op here. None if that is unknown, or if all refuse."""
    named = {name: x for name, x in op.kwargs.items() if name in Tensors._fields}
    settings: Any = {name: x for name, x in op.kwargs.items() if name not in named}
    nodes: Any = Tensors(*op.args, **named)  # type: ignore[arg-type]
    device = value_of(nodes.q).device
    inputs = op.all_input_nodes
    if any(None in shape for shape in shapes_as_written(inputs)) or (
        device.type == "cuda" and not torch.cuda.is_available()
    ):
        return None

    def stand_in(node: Node) -> Any:
        value = value_of(node)
        if not is_tensor(node):
            return example(value)
        return torch.empty([*map(example, value.shape)], dtype=value.dtype, device="meta")

    trained = [name for name, x in nodes.differentiable().items() if wants_gradient(x)]
    tensors: Any = torch.fx.map_arg(nodes, stand_in)
    options = Options(**torch.fx.map_arg(settings, stand_in))._replace(
        gradients=",".join(trained),
        deterministic=bool(trained) and torch.are_deterministic_algorithms_enabled(),
    )
    problem = Problem.of(tensors, options)._replace(device=device, gpu=gpu_of(device))
    try:
        return explain_problem(problem).backend
    except UnsupportedError:
        return None
