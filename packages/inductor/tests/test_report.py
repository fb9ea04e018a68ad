"""What a report says of each site, and that making one changes nothing."""

import copy
import linecache
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_inductor
import attnfuse_ops
from packages.inductor.tests.harness import noise


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def test_shapes_and_backend():
    def grouped(q, k, v):
        return by_hand(q, *(x.repeat_interleave(2, dim=1) for x in (k, v)))

    q, k, v = noise(2, 4, 5, 8).requires_grad_(), noise(2, 2, 7, 8), noise(2, 2, 7, 16)
    (site,) = attnfuse_inductor.report(grouped, q, k, v).sites
    assert site.shapes == (q.shape, k.shape, v.shape)
    assert site.backend == attnfuse_ops.explain(q, k, v).backend == "cpu"
    assert "on cpu; q [2, 4, 5, 8], k [2, 2, 7, 8], v [2, 2, 7, 16]" in str(site)


@pytest.mark.parametrize("attend", [by_hand, scaled_dot_product_attention])
@pytest.mark.parametrize(
    ("keys", "head_dim", "v_head_dim", "is_fused"),
    [
        (48, 3136, 3136, False),  # timm's XCA
        (48, 196, 196, False),
        (20, 32, 1000, False),
        (2, 128, 128, True),
        (64, 256, 256, True),
        (256, 512, 512, True),
    ],
)
def test_a_site_that_would_lose_is_left(attend, keys, head_dim, v_head_dim, is_fused):
    q, k = noise(1, 2, keys, head_dim, count=2)
    (site,) = attnfuse_inductor.report(attend, q, k, noise(1, 2, keys, v_head_dim)).sites
    assert site.fused == is_fused and site.shapes[1] == k.shape
    assert is_fused or f"head dim of {v_head_dim} is over 4 times its {keys} keys" in site.reason


def test_a_symbolic_length_that_outgrows_the_head_dim_is_fused():
    sites = []

    def backend(graph_module, example_inputs):
        sites.extend(attnfuse_inductor.fuse_attention(graph_module).sites)
        return graph_module

    compiled = torch.compile(by_hand, backend=backend, dynamic=True)
    for length in (5, 9, 100, 200):
        compiled(*noise(2, 3, length, 256, count=3))
    assert [(site.fused, site.shapes[0][2]) for site in sites] == [(False, 5), (True, 100)]


def clamped(q, k, v):
    scores = q @ k.mT
    scores = scores.clamp(-5, 5)  # here
    return scores.softmax(-1) @ v


def used_again(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    largest = weights.amax()  # here
    return weights @ v + largest


def changed_in_place(q, k, v):
    q = q + 1
    scores = q @ k.mT
    q.mul_(2)  # here
    return scores.softmax(-1) @ v, q


def weighed_by_key(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    weights = weights * k[..., None, :, 0]  # here
    return weights @ v


@pytest.mark.parametrize("attend", [clamped, used_again, changed_in_place, weighed_by_key])
def test_the_line_at_fault(attend):
    (site,) = attnfuse_inductor.report(attend, *noise(2, 3, 5, 8, count=3)).sites
    file, _, line = site.fault.rpartition(":")
    assert linecache.getline(file, int(line)).endswith("# here\n")
    assert site.fault in site.reason and site.backend is None
    assert site.shapes[0] == site.shapes[2] == (2, 3, 5, 8)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(9, 8, max_norm=0.5)
        self.norm = torch.nn.BatchNorm1d(5)
        self.register_buffer("replaced", torch.zeros(1))
        self.register_buffer("untraced", torch.zeros(1))
        self.calls, self.outputs = 0, []

    def forward(self, tokens, fails=False):
        x = torch.nn.functional.dropout(self.norm(self.embed(tokens)))
        self.replaced, self.calls, self.last = self.replaced + 1, self.calls + 1, x
        self.outputs.append(x)
        tokens.zero_()
        torch.compiler.disable(self.count)(fails)
        return by_hand(x, x, x)

    def count(self, fails):
        self.untraced.resize_(3).fill_(random.random())
        if fails:
            raise KeyboardInterrupt


@pytest.mark.parametrize("way", ["module", "closure", "interrupted"])
def test_it_leaves_everything_as_it_was(way):
    model, tokens = Stateful(), torch.randint(1, 9, (2, 5))
    before, generators = copy.deepcopy(model), (torch.get_rng_state(), random.getstate())
    if way == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            attnfuse_inductor.report(model, tokens, fails=True)
    else:
        assert attnfuse_inductor.report(
            model if way == "module" else lambda x: model(x), tokens
        ).sites
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.outputs, hasattr(model, "last")) == (0, [], False)
    assert model.training and tokens.all()
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
