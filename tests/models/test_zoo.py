"""Every site of every model in the zoo is fused, and the model still computes the same."""

import pytest
import torch

import attnfuse
from tests.models import zoo


def outputs_and_gradients(model, run, inputs, training):
    model.zero_grad()
    with torch.set_grad_enabled(training):
        outputs = run(**inputs)
    out = outputs.logits_per_text if "logits_per_text" in outputs else outputs.last_hidden_state
    if not training:
        return {"out": out}
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"out": out.detach(), **gradients}


def assert_like_eager(model, compiled, inputs, training):
    expected = outputs_and_gradients(model, model, inputs, training)
    actual = outputs_and_gradients(model, compiled, inputs, training)
    largest = max(x.abs().max().item() for x in expected.values())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5 * largest)


def pass_alone(sites):
    def backend(graph_module, example_inputs):
        sites.extend(attnfuse.fuse_attention(graph_module).sites)
        return graph_module

    return backend


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("model_type", zoo.ZOO)
def test_every_site_is_fused(model_type, batch, dynamic, training):
    model, sites = zoo.build(model_type), []
    compiled = torch.compile(model, backend=pass_alone(sites), dynamic=dynamic)
    assert_like_eager(model, compiled, zoo.inputs(model, batch), training)
    assert [site.reason for site in sites] == [None] * zoo.ZOO[model_type][0]
