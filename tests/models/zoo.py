"""Tiny transformers models with hand-written attention, and padded inputs for them."""

import torch
import transformers

VOCAB = 64
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": VOCAB}
_TEXT = {**_SIZES, "intermediate_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {**_GROUPED, "sliding_window": 4, "num_hidden_layers": 2}
_ALTERNATING = {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4, "vocab_size": VOCAB}
_T5 |= {"num_layers": 1, "num_decoder_layers": 1}
_BART = {"d_model": 32, "vocab_size": VOCAB, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
}
_VISION = {**_SIZES, "intermediate_size": 32, "image_size": 16, "patch_size": 4}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}

# Each model type: how many attention sites it has, and its configuration.
ZOO = {
    "t5": (3, _T5),
    "mt5": (3, _T5),
    "bert": (1, _TEXT),
    "distilbert": (1, {**_SIZES, "hidden_dim": 32}),
    "roberta": (1, _TEXT),
    "albert": (1, {**_TEXT, "embedding_size": 16}),
    "gpt2": (1, _TEXT),
    "gpt_neox": (1, _TEXT),
    "gptj": (1, {**_TEXT, "rotary_dim": 4}),
    "opt": (1, {**_TEXT, "ffn_dim": 32, "word_embed_proj_dim": 32}),
    "bloom": (1, _TEXT),
    "falcon": (1, _TEXT),
    "mpt": (1, _TEXT),
    "llama": (1, _GROUPED),
    "mistral": (1, {**_GROUPED, "sliding_window": 4}),
    "qwen3": (1, _GROUPED),
    "phi3": (1, _GROUPED),
    "gemma2": (2, {**_ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}),
    "gemma3_text": (2, {**_ALTERNATING, "query_pre_attn_scalar": 8}),
    "gpt_oss": (2, {**_ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "deepseek_v3": (1, {**_TEXT, **_LATENT, "num_key_value_heads": 4, "v_head_dim": 6}),
    "whisper": (
        3,
        {
            **_BART,
            "num_mel_bins": 8,
            "max_source_positions": 12,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "bart": (3, _BART),
    "vit": (1, _VISION),
    "swin": (
        2,
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 16,
            "window_size": 4,
            "depths": [2],
            "num_heads": [2],
        },
    ),
    "deberta-v2": (
        1,
        {
            **_TEXT,
            "relative_attention": True,
            "pos_att_type": ["p2c", "c2p"],
            "max_position_embeddings": 32,
        },
    ),
    "modernbert": (
        2,
        {
            **_TEXT,
            "num_hidden_layers": 2,
            "local_attention": 4,
            "cls_token_id": 1,
            "sep_token_id": 2,
        },
    ),
    "clip": (2, {"text_config": _TEXT, "vision_config": _VISION, "projection_dim": 8}),
}

# Unusual spellings: local blocks with global keys, einsum over sequence-first tensors, torch's own
# multi-head attention with a gated bias, and a finite fill before a bias.
MORE = {
    "longt5": (
        3,
        {
            **_T5,
            "encoder_attention_type": "transient-global",
            "local_radius": 3,
            "global_block_size": 4,
        },
    ),
    "xlnet": (1, {**_SIZES, "d_head": 8, "d_inner": 32}),
    "wavlm": (
        1,
        {
            **_TEXT,
            "conv_dim": (8, 8),
            "conv_stride": (4, 4),
            "conv_kernel": (8, 8),
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
        },
    ),
    "gpt_neo": (1, {**_TEXT, "attention_types": [[["local"], 1]], "window_size": 4}),
}


def build(model_type, attention="eager", **overrides):
    """A model whose logits are large: tiny weights would hide a lost cap, sink or bias."""
    torch.manual_seed(0)
    _, settings = (ZOO | MORE).get(model_type, (None, _GROUPED))
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    config.use_cache = False
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def inputs(model, batch, length=11):
    """Keyword arguments for the model. The last sequence is padded."""
    generator = torch.Generator().manual_seed(1)
    kind = model.config.model_type
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -3:] = 0
    text = {
        "input_ids": torch.randint(3, VOCAB, (batch, length), generator=generator),
        "attention_mask": mask,
    }
    pixels = {"pixel_values": torch.randn(batch, 3, 16, 16, generator=generator)}
    decoder = {"decoder_input_ids": torch.randint(3, VOCAB, (batch, 7), generator=generator)}
    if kind == "whisper":
        return {"input_features": torch.randn(batch, 8, 24, generator=generator)} | decoder
    if kind == "wavlm":
        return {"input_values": torch.randn(batch, 200, generator=generator)}
    if kind in ("vit", "swin"):
        return pixels
    if kind == "clip":
        return text | pixels
    return text | decoder if model.config.is_encoder_decoder else text
