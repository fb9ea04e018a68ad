"""Runs a function eagerly and through the pass alone, and holds the two to the same results."""

from typing import NamedTuple

import torch

import attnfuse_inductor
from attnfuse_ops import attention_forward

OP = attention_forward


class Fused(NamedTuple):
    sites: list
    graph: torch.fx.Graph

    @property
    def op(self):
        (node,) = (node for node in self.graph.nodes if node.target is OP)
        return node

    def shape(self, node):
        return tuple(node.meta["example_value"].shape)


def results(function, inputs, training):
    """Outputs, gradients, and the inputs as the function left them."""
    leaves = [x.detach().clone().requires_grad_(training and x.is_floating_point()) for x in inputs]
    arguments = [x.clone() for x in leaves]
    torch.manual_seed(0)
    outputs = function(*arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if training:
        generator = torch.Generator().manual_seed(1)
        sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs).backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return outputs, gradients, arguments


def run_fused(function, *inputs, training=True, dynamic=False, tolerance=2e-4):
    sites, graphs = [], []

    def backend(graph_module, example_inputs):
        sites.extend(attnfuse_inductor.fuse_attention(graph_module).sites)
        graph_module.graph.lint()
        graphs.append(graph_module.graph)
        return graph_module

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    actual, expected = results(compiled, inputs, training), results(function, inputs, training)
    assert not [site for site in sites if "the rewriter failed" in str(site)]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert ours.squeeze().stride() == theirs.squeeze().stride()
    return Fused(sites, graphs[-1])


def noise(*shape, count=None):
    generator = torch.Generator().manual_seed(sum(shape))
    tensors = [1.5 * torch.randn(shape, generator=generator) for _ in range(count or 1)]
    return tensors if count else tensors[0]
