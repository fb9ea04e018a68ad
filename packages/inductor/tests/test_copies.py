"""In a model's usual memory orders, a fused site copies no more than the code that it replaces."""

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import attnfuse_inductor
from packages.inductor.tests.harness import noise

B, S, H, D = 2, 12, 4, 8


def by_hand(q, k, v):
    return (q @ k.mT * D**-0.5).softmax(-1) @ v


def batch_first(attend, x, w):
    q, k, v = (linear(x, each).view(B, S, H, D).transpose(1, 2) for each in w)
    return linear(attend(q, k, v).transpose(1, 2).reshape(B, S, -1), w[0])


def one_projection(attend, x, w):
    q, k, v = linear(x, w.flatten(0, 1)).view(B, S, 3, H, D).permute(2, 0, 3, 1, 4).unbind()
    return linear(attend(q, k, v).transpose(1, 2).contiguous().view(B, S, -1), w[0])


def sequence_first(attend, x, w):
    q, k, v = (linear(x.view(S, B, -1), each).view(S, B, H, D).permute(1, 2, 0, 3) for each in w)
    return linear(attend(q, k, v).permute(2, 0, 1, 3).reshape(S, B, -1), w[0])


def heads_first(attend, x, w):
    q, k, v = (linear(x, each).view(B, H, S, D) for each in w)
    return linear(attend(q, k, v).reshape(B, S, -1), w[0])


def copies(function, x, w):
    """How many tensors as large as the output it copies, forward and backward."""
    function(x, w)
    with torch.profiler.profile(record_shapes=True) as profile:
        out = function(x, w)
        torch.autograd.grad(out, x, torch.ones_like(out))
    shapes = [x.input_shapes[0] for x in profile.events() if x.name == "aten::clone"]
    return sum(torch.Size(shape).numel() == x.numel() for shape in shapes)


@pytest.mark.parametrize("attend", [by_hand, scaled_dot_product_attention])
@pytest.mark.parametrize("layer", [batch_first, one_projection, sequence_first, heads_first])
def test_a_fused_site_copies_nothing(layer, attend):
    def model(x, w):
        return layer(attend, x, w)

    def backend(graph_module, example_inputs):
        assert [site.fused for site in attnfuse_inductor.fuse_attention(graph_module).sites] == [
            True
        ]
        return graph_module

    torch._dynamo.reset()
    inputs = noise(B, S, H * D).requires_grad_(), noise(3, H * D, H * D)
    assert copies(lambda x, w: batch_first(by_hand, x, w), *inputs) > 0
    assert copies(torch.compile(model, backend=backend, fullgraph=True), *inputs) == 0
