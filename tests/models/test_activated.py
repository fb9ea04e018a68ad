"""Unedited models of four libraries give stock's outputs and gradients under `activate()`."""

import pytest
import torch
import transformers
from torch import nn

import attnfuse_ops
from tests.models import zoo

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")

PADDING = torch.arange(9) >= torch.tensor([[9], [6]])


def multihead():
    x, y = torch.randn(7, 2, 16), torch.randn(9, 2, 16)
    keywords = {"key_padding_mask": PADDING, "need_weights": False}
    return nn.MultiheadAttention(16, 2), {"query": x, "key": y, "value": y, **keywords}


def transformer():
    model = nn.Transformer(16, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    inputs = {"src": torch.randn(2, 9, 16), "tgt": torch.randn(2, 5, 16)}
    masks = {"tgt_mask": model.generate_square_subsequent_mask(5), "src_key_padding_mask": PADDING}
    return model, inputs | masks


def from_zoo(model_type):
    def make():
        model = zoo.build(model_type, "sdpa")
        return model, zoo.inputs(model, batch=2)

    return make


def from_timm(name, **sizes):
    def make():
        import timm

        model = timm.create_model(name, img_size=64, num_classes=5, **sizes)
        return model, {"x": torch.randn(2, 3, 64, 64)}

    return make


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[32],
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=4,
    )
    prompt = {"encoder_hidden_states": torch.randn(2, 9, 16), "encoder_attention_mask": ~PADDING}
    return model, {"sample": torch.randn(2, 4, 8, 8), "timestep": 3, **prompt}


def autoencoder():
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=[32]), {"sample": torch.randn(1, 3, 8, 8)}


def flux():
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(5, 3),
    }


FROM_ZOO = ["bert", "gpt2", "llama", "bart", "t5", "vit", "clip", "whisper"]
MODELS = {
    "torch/MultiheadAttention": multihead,
    "torch/Transformer": transformer,
    **{f"transformers/{name}": from_zoo(name) for name in FROM_ZOO},
    "timm/vit": from_timm("vit_tiny_patch16_224", depth=2),
    "timm/beit": from_timm("beit_base_patch16_224", embed_dim=24, depth=1),
    "timm/eva02": from_timm("eva02_tiny_patch14_224", patch_size=16, depth=1),
    "timm/hiera": from_timm("hiera_tiny_224", embed_dim=8, stages=(1, 1, 1, 1)),
    "diffusers/unet": unet,
    "diffusers/autoencoder": autoencoder,
    "diffusers/flux": flux,
}


def built(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs


def results(model, inputs):
    """The first output, and the gradients if they are on."""
    out = model(**inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    if not out.requires_grad:
        return [out]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    weights = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(out, weights, upstream.to(out), materialize_grads=True)
    return [out, torch.cat([x.flatten() for x in found])]


def profiled(model, inputs):
    with torch.profiler.profile() as profile:
        found = results(model, inputs)
    return found, {event.name for event in profile.events()}


def assert_ours_and_as_stock(model, inputs, expected, tolerance=1e-5):
    with attnfuse_ops.activate():
        actual, names = profiled(model, inputs)
        unwatched = results(model, inputs)
    assert "attnfuse::attention_forward" in names
    assert ("attnfuse::attention_backward" in names) == torch.is_grad_enabled()
    assert not any(name.startswith("aten::_scaled_dot_product") for name in names)
    for a, u, e in zip(actual, unwatched, expected, strict=True):
        assert (a.dtype, a.stride()) == (e.dtype, e.stride()) and torch.equal(a, u)
        assert (a - e).abs().max() <= tolerance * e.abs().max()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name):
    model, inputs = built(name)
    assert_ours_and_as_stock(model, inputs, results(model, inputs))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "torch/Transformer"])
@torch.inference_mode()
def test_inference(name):
    model, inputs = built(name)
    assert_ours_and_as_stock(model, inputs, results(model, inputs))


@pytest.mark.parametrize("name", ["transformers/llama", "timm/vit", "diffusers/unet"])
def test_autocast_is_as_near_to_float32_as_stocks(name):
    model, inputs = built(name)
    exact = results(model, inputs)
    with torch.autocast("cpu"):
        stock = results(model, inputs)
        with attnfuse_ops.activate():
            actual, names = profiled(model, inputs)
    assert "attnfuse::attention_backward" in names
    for a, s, e in zip(actual, stock, exact, strict=True):
        assert a.dtype == s.dtype and (a - e).norm() <= 2 * (s - e).norm()


@pytest.mark.sweep(each=[], always=lambda name: name == "torch/Transformer")
@pytest.mark.parametrize("name", MODELS)
def test_stock_compile(name):
    torch.compiler.reset()
    model, inputs = built(name)
    compiled = torch.compile(model, backend="aot_eager")
    assert_ours_and_as_stock(compiled, inputs, results(model, inputs))


def test_generation():
    model = transformers.AutoModelForCausalLM.from_config(zoo.build("llama", "sdpa").config)
    prompt = {"input_ids": torch.randint(3, zoo.VOCAB, (2, 9)), "attention_mask": ~PADDING.flip(1)}
    settings = {
        "max_new_tokens": 8,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(**prompt, **settings).logits
    with attnfuse_ops.activate():
        torch.testing.assert_close(model.generate(**prompt, **settings).logits, expected)


@torch.no_grad()
def test_what_activation_reaches_is_as_the_manual_says():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 64, 16)

    def is_ours(model, **inputs):
        return "attnfuse::attention_forward" in profiled(model, inputs)[1]

    with attnfuse_ops.activate():
        assert is_ours(layer, src=x)
        assert is_ours(layer.self_attn, query=x, key=x, value=x, need_weights=False)
        assert not is_ours(layer.self_attn, query=x, key=x, value=x)
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            assert is_ours(layer, src=x)
            assert not is_ours(layer.self_attn, query=x, key=x, value=x)  # It returns weights.
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
