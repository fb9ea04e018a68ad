"""Every site of every model in the zoo is fused, and the model still computes the same."""

import itertools

import pytest
import torch

import attnfuse_inductor
from attnfuse_ops import kernels_in_profile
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
        sites.extend(attnfuse_inductor.fuse_attention(graph_module).sites)
        return graph_module

    return backend


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def train_without_dropout(model):
    for holder in (*model.modules(), model.config):
        for name, value in list(vars(holder).items()):
            if ("drop" in name or name == "p") and isinstance(value, float):
                setattr(holder, name, 0.0)
    return model.train()


GRID = list(itertools.product((1, 2), (False, True), (False, True)))


@pytest.mark.sweep(each=["batch", "dynamic", "training"], at_least=14)
@pytest.mark.parametrize(("batch", "dynamic", "training"), GRID)
@pytest.mark.parametrize("model_type", zoo.ZOO)
def test_every_site_is_fused(model_type, batch, dynamic, training):
    model, sites = zoo.build(model_type), []
    model = train_without_dropout(model) if training else model
    compiled = torch.compile(model, backend=pass_alone(sites), dynamic=dynamic)
    assert_like_eager(model, compiled, zoo.inputs(model, batch), training)
    assert [site.reason for site in sites] == [None] * zoo.ZOO[model_type][0]


@pytest.mark.sweep(each=[], always=lambda training, **_: training)
@pytest.mark.parametrize(
    ("model_type", "attention", "batch", "dynamic", "training"),
    [
        ("llama", "eager", 1, False, True),
        ("gemma2", "eager", 2, True, False),
        ("llama", "sdpa", 2, False, False),
    ],
)
def test_through_inductor(model_type, attention, batch, dynamic, training):
    model = zoo.build(model_type, attention)
    inputs = zoo.inputs(model, batch)
    compiled = torch.compile(model, backend="attnfuse", fullgraph=True, dynamic=dynamic)
    assert_like_eager(model, compiled, inputs, training)
    with torch.profiler.profile() as profile:
        outputs_and_gradients(model, compiled, inputs, training)
    assert kernels_in_profile(profile).total() == zoo.ZOO[model_type][0] * (1 + training)
