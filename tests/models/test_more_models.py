"""Models with unusual attention are fused too, by the same rules as the zoo's."""

import pytest
import torch

import attnfuse_inductor
from tests.models import zoo


def output_and_gradients(model, run, inputs):
    out = run(**inputs).last_hidden_state
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    return out, *torch.autograd.grad(out, [*model.parameters()], upstream, materialize_grads=True)


@pytest.mark.parametrize("model_type", zoo.MORE)
def test_every_site_is_fused(model_type):
    model, sites = zoo.build(model_type), []
    inputs = zoo.inputs(model, batch=2)

    def pass_alone(graph_module, example_inputs):
        sites.extend(attnfuse_inductor.fuse_attention(graph_module).sites)
        return graph_module

    torch._dynamo.reset()
    actual = output_and_gradients(model, torch.compile(model, backend=pass_alone), inputs)
    expected = output_and_gradients(model, model, inputs)
    largest = max(x.abs().max().item() for x in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5 * largest)
    assert [site.reason for site in sites] == [None] * zoo.MORE[model_type][0]
