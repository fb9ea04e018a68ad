"""The mask that a model holds acts as eager attention's tensor, and is built only if touched."""

import copy
import operator
import pickle

import pytest
import torch
import transformers
from transformers import masking_utils

from attnfuse_hf.forward import attention_forward
from attnfuse_hf.lazy_mask import LazyMask
from tests.hf import tiny
from tests.hf.pairs import CACHE, assert_close, left_padded, no_square_mask, tokens

PADDING = left_padded()["attention_mask"].flip(1)
PACKED = torch.tensor([[*range(4), *range(5)]])
KINDS = {
    "causal": lambda *x: masking_utils.create_causal_mask(*x, None, None),
    "padded": lambda *x: masking_utils.create_causal_mask(*x, PADDING, None),
    "window": lambda *x: masking_utils.create_sliding_window_causal_mask(*x, None, None),
    "packed": lambda *x: masking_utils.create_causal_mask(*x, None, None, PACKED),
    "encoder": lambda *x: masking_utils.create_bidirectional_mask(*x, PADDING),
}
SCORES = torch.rand(2, 4, 9, 9)
USES = {
    "index": lambda m: (m[1], m[:, :, :, :5], m[..., 2:], m[:, 0, torch.tensor([3, 1])]),
    "last_queries": lambda m: [m[:, :, n:, :].clone() for n in (-20, -2, 0, 3, 20)],
    "their_sizes": lambda m: [m[:, :, n:].shape for n in (-20, -2, 0, 3, 20)],
    "operators": lambda m: (m + SCORES, SCORES + m, 1 - m, m / 2, -m, m == 0, m != 0, m < SCORES),
    "methods": lambda m: (m.bool(), m.to(torch.float64), m.expand(2, 4, 9, 9), m.mT, m.min()),
    "functions": lambda m: (torch.cat([m, m], 3), torch.add(SCORES, other=m), torch.zeros_like(m)),
    "argument": lambda m: (SCORES.clone().add_(m), SCORES.masked_fill(m < 0, 0)),
    "python": lambda m: (len(m), list(m)),
}


def masks(kind):
    configs = [
        transformers.MistralConfig(sliding_window=3, attn_implementation=name)
        for name in ("eager", "attnfuse")
    ]
    eager, ours = (KINDS[kind](config, torch.empty(2, 9, 0)) for config in configs)
    assert isinstance(ours, LazyMask)
    return eager, ours


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_as_the_tensor(kind, use):
    eager, ours = masks(kind)
    torch.testing.assert_close(USES[use](ours), USES[use](eager), rtol=0, atol=0)


@pytest.mark.parametrize("use", USES)
def test_it_acts_so_in_one_graph(use):
    torch._dynamo.reset()
    config = transformers.MistralConfig(attn_implementation="attnfuse")

    def make_and_use(embeddings):
        return USES[use](KINDS["padded"](config, embeddings))

    compiled = torch.compile(make_and_use, backend="eager", fullgraph=True)
    expected = USES[use](masks("padded")[0])
    torch.testing.assert_close(compiled(torch.empty(2, 9, 0)), expected, rtol=0, atol=0)


def test_it_is_copied_and_pickled_as_the_tensor():
    eager, ours = masks("window")
    assert torch.equal(copy.deepcopy(ours), eager)
    assert torch.equal(pickle.loads(pickle.dumps(ours)), eager)


def test_asking_about_it_or_moving_it_builds_nothing():
    eager, ours = masks("padded")
    facts = operator.attrgetter("shape", "dtype", "device", "ndim")
    assert facts(ours) == facts(eager)
    assert (ours.size(), ours.size(-1), ours.dim()) == (eager.shape, 9, 4)
    assert not hasattr(ours, "keys")
    assert ours.to("cpu", non_blocking=True) is ours
    assert ours.to("meta").device.type == "meta"
    assert ours[:, :, -2:].shape == (2, 1, 2, 9)
    assert not ours.is_touched()


@pytest.mark.parametrize("kind", KINDS)
def test_attention_on_the_last_queries(kind):
    q, k, v = torch.randn(3, 2, 2, 9, 8)
    results = [attention_forward(None, q[:, :, -6:], k, v, m[:, :, -6:])[0] for m in masks(kind)]
    assert_close(*results)


@pytest.mark.parametrize(
    "write",
    [
        lambda m: operator.setitem(m, (..., 1), -torch.inf),
        lambda m: operator.iadd(m, SCORES[:, :1]),
        lambda m: m.zero_(),
        lambda m: m[:, :, 4:].zero_(),
    ],
)
def test_attention_sees_what_was_written(write):
    q, k, v = torch.randn(3, 2, 2, 9, 8)
    results = []
    for mask in masks("causal"):
        earlier_view = mask[:, :, 3:]
        write(mask)
        whole, _ = attention_forward(None, q, k, v, mask)
        results.append((whole, attention_forward(None, q[:, :, 3:], k, v, earlier_view)[0]))
    assert_close(*results)


@torch.no_grad()
def test_it_is_of_the_step_at_which_it_was_made():
    model = tiny.build("llama", "attnfuse")
    cache = transformers.StaticCache(model.config, 8)
    model(tokens(1, 3), **{CACHE: cache})
    mask = masking_utils.create_causal_mask(model.config, torch.empty(1, 1, 0), None, cache)
    model(tokens(1, 1), **{CACHE: cache})
    assert (mask == 0).flatten().tolist() == [True] * 4 + [False] * 4


@torch.no_grad()
def test_shared_layers_need_no_square_and_break_no_graph():
    torch._dynamo.reset()
    eager, ours = (tiny.build("gemma4_text", name) for name in ("eager", "attnfuse"))
    inputs = {**left_padded(), "logits_to_keep": 2}
    expected = eager(**inputs).logits
    with no_square_mask():
        assert_close(ours(**inputs).logits, expected)
    assert_close(torch.compile(ours, backend="eager", fullgraph=True)(**inputs).logits, expected)


def test_a_compiled_step_computes_with_the_mask_that_generate_made():
    torch._dynamo.reset()
    eager, ours = (tiny.build("doge", name, num_hidden_layers=1) for name in ("eager", "attnfuse"))
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "cache_implementation": "static"}
    actual = ours.generate(**left_padded(), **settings, compile_config=config)
    assert torch.equal(actual, eager.generate(**left_padded(), **settings))
    assert len(graphs) == 1
