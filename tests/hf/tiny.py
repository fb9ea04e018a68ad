"""Shrinks any model type's default configuration, and guesses inputs for it."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB, WIDTH, HEADS, LAYERS, LENGTH = 128, 32, 4, 2, 9
_MOST_PARAMETERS = 30_000_000
_NAMES_BY_SIZE = {
    VOCAB: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size",
    WIDTH: """hidden_size d_model n_embd embed_dim dim hidden_dim embedding_size emb_dim
        intermediate_size intermediate_size_mlp moe_intermediate_size d_ff ffn_dim n_inner mlp_dim
        shared_expert_intermediate_size shared_intermediate_size encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size word_embed_proj_dim
        projection_dim vision_output_dim out_hidden_size output_dim encoder_hidden_size
        cross_attention_hidden_size projection_size
        lru_width pooler_hidden_size decoder_hidden_size decoder_intermediate_size""",
    HEADS: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads
        num_key_value_heads num_kv_heads encoder_num_key_value_heads decoder_num_key_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads sliding_window attention_chunk_size local_attention""",
    WIDTH // HEADS: """head_dim d_kv global_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim
        v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim rotary_dim
        hidden_size_per_layer_input mamba_d_state mamba_d_head mamba_n_heads mamba_chunk_size
        mamba_head_dim mamba_num_heads ssm_state_size""",
    LAYERS: """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers
        num_experts_per_tok moe_topk moe_k""",
    1: "n_group topk_group first_k_dense_replace",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "vocab_size",
)
_DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names")
_BY_LAYER = ("layer", "mlp_layer", "no_rope", "intermediate_size", "activation_sparsity")
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 1}
_STAGES = {"depths": [2], "num_heads": [2], "window_size": 2}
# What the rules above miss, or what turns on a model's unusual use of attention.
SPECIAL = {
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 8},
    "gemma3n_text": _SHARED_KEYS
    | {"intermediate_size": WIDTH, "activation_sparsity_pattern": [0.0] * 4},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 4, "codebook_size": 8},
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},  # The outer two are convolutions.
    "swin": _STAGES,
    "donut-swin": _STAGES,
}
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MODEL_TYPES = sorted(
    {*modeling_auto.MODEL_MAPPING_NAMES, *_CAUSAL}
    | {*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)


class NotBuildable(Exception):
    """These guesses don't fit the model type. It says nothing about attnfuse."""


def _shrunk(config):
    """Only what differs from the default, so that a configuration derives the rest afresh."""
    fields, changes = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = {k: x for k, x in value.items() if k not in _DERIVED} | _shrunk(part)
        elif name in _SIZES and type(value) is int and value:
            changes[name] = min(value, _SIZES[name])
        elif name in _NEEDED and value is None:
            changes[name] = _SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            changes[name] = value if value < 3 else VOCAB - 1 - len(changes) % 28
        elif name.startswith(_BY_LAYER) and isinstance(value, list) and len(value) == depth:
            others = [x for x in value if x != value[0]]  # One layer of each of two kinds.
            changes[name] = [value[0], others[-1] if others else value[0]]
        elif name == "rope_parameters" and value and _has_sections(config, value):
            pairs = int(WIDTH // HEADS * value.get("partial_rotary_factor", 1)) // 2
            changes[name] = value | {"mrope_section": [pairs - 2, 1, 1]}
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int:
        changes["image_size"] = min(config.image_size, 4 * config.patch_size)
    return changes | SPECIAL.get(config.model_type, {})


def _has_sections(config, rope):
    return "mrope_section" in rope or re.match(
        r"qwen2.*vl|glm(4v|_ocr|_image)|paddle", config.model_type
    )


def model_class(model_type):
    """One that generates, if there is one."""
    for names in (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        {} if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES else _CAUSAL,
        modeling_auto.MODEL_MAPPING_NAMES,
    ):
        if name := names.get(model_type):
            return getattr(transformers, name if isinstance(name, str) else name[0])
    raise KeyError(model_type)


def configuration(model_type, attention, **overrides):
    changes = _shrunk(transformers.AutoConfig.for_model(model_type)) | overrides
    return transformers.AutoConfig.for_model(model_type, **changes, attn_implementation=attention)


def outline(model_type, attention, **overrides):
    with torch.device("meta"):
        return model_class(model_type)(configuration(model_type, attention, **overrides))


def build(model_type, attention, **overrides):
    """Large weights show a wrong mask."""
    if (count := outline(model_type, attention, **overrides).num_parameters()) > _MOST_PARAMETERS:
        raise NotBuildable(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(model_type)(configuration(model_type, attention, **overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def guesses_at_inputs(model):
    """Keyword arguments, the fullest first. The second text is padded."""
    generator = torch.Generator().manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    mask = (torch.arange(LENGTH) >= torch.tensor([[0], [3]])).long()
    mask = mask if model.can_generate() else mask.flip(1)  # CLIP would pool a padding token.
    ids = torch.randint(3, 64, (2, LENGTH), generator=generator)
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    image = (getattr(vision, "num_channels", 3), *([size] * 2 if type(size) is int else size))
    frames = 2 * getattr(config, "max_source_positions", 16)
    bins = getattr(config, "num_mel_bins", 80)
    shapes = {
        "pixel_values": [image, (getattr(config, "num_frames", 2), *image)],
        "input_values": [(4000,), (1, 4000)],
        "input_features": [(bins, frames), (frames, bins), (frames, 128), (frames, 160)],
    }
    if "grid_thw" in takes and type(patch := getattr(config, "patch_size", None)) is int:
        grid = {"grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
        depth = 3 * getattr(config, "temporal_patch_size", 1)
        yield {next(iter(takes)): torch.randn(24, depth * patch**2, generator=generator)} | grid
    text = {"input_ids": ids, "attention_mask": mask} if "input_ids" in takes else {}
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in takes else {}
    for name in [name for name in shapes if name in takes]:
        for shape in shapes[name]:
            if torch.Size(shape).numel() < 1_000_000:
                yield {name: torch.randn(2, *shape, generator=generator)} | text | decoder
    if text:
        yield text | decoder
