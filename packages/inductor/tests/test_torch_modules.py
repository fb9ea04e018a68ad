"""torch's own attention modules, which Dynamo does not trace into."""

import pytest
import torch

import attnfuse_inductor
from packages.inductor.tests.harness import noise, run_fused

PADDING = torch.arange(7) >= torch.tensor([[7], [4]])


@pytest.fixture
def attention():
    torch.manual_seed(0)
    return torch.nn.MultiheadAttention(16, 4, batch_first=True)


@pytest.mark.parametrize(("need_weights", "dynamic"), [(False, False), (True, True)])
def test_multihead_attention(attention, need_weights, dynamic):
    def attend(x, memory, padding, bias):
        out, _ = attention(x, memory, memory, padding, need_weights, bias)
        return out.add_(1)

    padding = torch.where(PADDING, -torch.inf, 0)
    inputs = noise(2, 5, 16), noise(2, 7, 16), padding, noise(5, 7)
    (site,) = run_fused(attend, *inputs, dynamic=dynamic).sites
    assert site.fused and site.source.startswith(f"{__file__}:")


def test_weights_that_are_used_are_kept(attention):
    (site,) = run_fused(lambda x: attention(x, x, x), noise(2, 7, 16)).sites
    assert "also used by" in site.reason


def test_autocast_inside_the_graph(attention):
    def attend(x):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(x, x, x)[0]

    (site,) = run_fused(attend, noise(2, 7, 16)).sites
    assert "inside torch's multi_head_attention_forward" in site.reason


def test_a_transformer_layer_and_its_fast_path():
    layer = torch.nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=True)

    def encode(x):
        return layer(x, src_key_padding_mask=PADDING)

    assert [site.reason for site in run_fused(encode, noise(2, 7, 16)).sites] == [None]
    layer.eval().requires_grad_(False)
    (site,) = attnfuse_inductor.report(layer, noise(2, 7, 16)).sites
    assert "inside torch's _transformer_encoder_layer_fwd" in site.reason
