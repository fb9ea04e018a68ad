"""Libraries' hand-written attention under `optimize`: every site is fused, and nothing changes."""

import copy

import pytest
import timm
import torch
import transformers
import x_transformers
from timm.models import mvitv2

from attnfuse_inductor.eager import fusion
from attnfuse_optimize import handwritten, optimize


@pytest.fixture(autouse=True)
def fuse_small_calls(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(handwritten, "FEWEST_SCORES", 64)


def text(size):
    mask = torch.arange(size) < torch.tensor([[size], [size // 2], [size - 1]])
    return {"input_ids": torch.randint(3, 50, (3, size)), "attention_mask": mask.long()}


def tokens(size):
    ids, mask = text(size).values()
    return {"x": ids, "mask": mask.bool()}


def images(name, side):
    return lambda size: {name: torch.randn(size // 6, 3, side, side)}


def mpnet():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    config = transformers.MPNetConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    return transformers.MPNetModel(config, add_pooling_layer=False)


def bloom():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=32, n_layer=2, n_head=4)
    return transformers.BloomForCausalLM(config)


def swin():
    config = transformers.SwinConfig(image_size=56, embed_dim=16, depths=[2], num_heads=[2])
    return transformers.SwinModel(config)


def timm_swin():
    sizes = {"img_size": 56, "embed_dim": 16, "depths": (2,), "num_heads": (2,)}
    return timm.create_model("swin_tiny_patch4_window7_224", **sizes)


def mvit(use_cls_token):
    config = mvitv2.MultiScaleVitCfg(depths=(1, 1), embed_dim=16, use_cls_token=use_cls_token)
    return lambda: mvitv2.MultiScaleVit(config, img_size=(64, 64))


def decoder(**options):
    def build():
        layers = x_transformers.Decoder(dim=32, depth=2, heads=4, **options)
        return x_transformers.TransformerWrapper(num_tokens=50, max_seq_len=64, attn_layers=layers)

    return build


DECODERS = {
    "rotary_pos_emb": True, "alibi_pos_bias": True, "rel_pos_bias": True, "attn_kv_heads": 2,
    "attn_one_kv_head": True, "attn_qk_norm": True, "attn_num_mem_kv": 3, "attn_add_zero_kv": True,
    "attn_head_learned_sink": True, "attn_max_attend_past": 5,
}  # fmt: skip
# Each has two attention layers.
MODELS = {
    "mpnet": (mpnet, text),
    "bloom": (bloom, text),
    "swin": (swin, images("pixel_values", 56)),
    "timm_swin": (timm_swin, images("x", 56)),
    "mvit": (mvit(False), images("x", 64)),
    "mvit_class_token": (mvit(True), images("x", 64)),
    "decoder": (decoder(), tokens),
    **{name: (decoder(**{name: value}), tokens) for name, value in DECODERS.items()},
}


def results(model, inputs):
    """The output, the gradients, and the ops that forward ran."""
    with torch.profiler.profile() as profile:
        out = model(**inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    loss = (out * torch.randn(out.shape, generator=torch.Generator().manual_seed(1))).mean()
    gradients = ()
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, model.parameters(), materialize_grads=True)
    return (out, *gradients), [event.name for event in profile.events()]


@pytest.mark.parametrize("name", MODELS)
def test_every_site_is_fused_at_every_size(name, monkeypatch):
    build, inputs_of = MODELS[name]
    stock = build().eval()
    ours = copy.deepcopy(stock)
    report = optimize(ours)
    for size, training in [(19, True), (33, False)]:
        inputs = inputs_of(size)
        with torch.set_grad_enabled(training):
            (expected, _), (got, ops) = results(stock, inputs), results(ours, inputs)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)
        assert "aten::_softmax" not in ops and not report.left
        monkeypatch.setattr(fusion, "_trace", None)  # The first graph must serve the next size.
    assert ops.count("attnfuse::attention_forward") == 2


@pytest.mark.parametrize("name", ["mpnet", "bloom"])
def test_output_attentions(name):
    stock, inputs = MODELS[name][0]().eval(), text(20)
    ours = copy.deepcopy(stock)
    optimize(ours)
    expected, got = (x(**inputs, output_attentions=True).attentions for x in (stock, ours))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_generate():
    stock, prompt = bloom().eval(), text(20)["input_ids"]
    ours = copy.deepcopy(stock)
    optimize(ours)
    assert torch.equal(*[x.generate(prompt, max_new_tokens=5) for x in (ours, stock)])


@pytest.mark.parametrize(
    "option", ["residual_attn", "attn_pre_talking_heads", "attn_softclamp_logits", None]
)
def test_a_decoder_that_needs_its_scores_gets_them(option):
    stock, inputs = decoder(**{option: True} if option else {})().eval(), tokens(20)
    ours = copy.deepcopy(stock)
    optimize(ours)
    torch.testing.assert_close(results(ours, inputs)[0], results(stock, inputs)[0])
    torch.testing.assert_close(*[x(**inputs, return_attn=True) for x in (ours, stock)])
