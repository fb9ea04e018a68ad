"""Random inputs for a transformers model of any kind, of the shapes that its config states."""

import inspect
from typing import Any

import torch
from torch import Tensor

from attnfuse_cli.common import CommandError

_IMAGE_SIZE = 224  # for a model that takes any
_SAMPLES_PER_FRAME = 320  # 20 ms of speech at 16 kHz
_FEATURE_WIDTHS = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")


def has_length(model: Any) -> bool:
    """Whether the caller chooses how many tokens or frames it gets."""
    config = model.config
    if _has_decoder(model) or model.main_input_name == "input_ids":
        return True
    return model.main_input_name != "pixel_values" and _fixed_spectrogram(config) is None


def sample_inputs(model: Any, batch: int, length: int) -> dict[str, Any]:
    """Keywords for the model, on its device."""
    config, name = model.config, model.main_input_name
    parameters = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)

    def tokens() -> Tensor:
        text = config.get_text_config(decoder=_has_decoder(model) or None)
        return torch.randint(text.vocab_size, (batch, length), generator=generator)

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(model.dtype)

    inputs = {}
    if name == "input_ids":
        inputs[name] = tokens()
        inputs["attention_mask"] = torch.ones_like(inputs[name])
        # Such as CLIP. A model that has a token for images also runs without any.
        if hasattr(config, "vision_config") and getattr(config, "image_token_id", None) is None:
            inputs["pixel_values"] = noise(*_image(config))
    elif name == "pixel_values":
        inputs[name] = noise(*_image(config))
    elif name in ("input_values", "input_features"):
        inputs[name] = noise(*_sound(config, name, length))
    else:
        raise CommandError(f"{model.name_or_path} takes {name}, which is no text, image or sound")
    if _has_decoder(model):
        inputs["decoder_input_ids"] = tokens()
    on_device: dict[str, Any] = {key: x.to(model.device) for key, x in inputs.items()}
    return on_device | ({"use_cache": False} if "use_cache" in parameters else {})


def _has_decoder(model: Any) -> bool:
    return "decoder_input_ids" in inspect.signature(model.forward).parameters


def _image(config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    return (*frames, getattr(config, "num_channels", 3), *sides)


def _sound(config: Any, name: str, frames: int) -> tuple[int, ...]:
    config = getattr(config, "encoder", None) or config
    if shape := _fixed_spectrogram(config):
        return shape
    if name == "input_values":
        return (frames * getattr(config, "inputs_to_logits_ratio", _SAMPLES_PER_FRAME),)
    for attribute in _FEATURE_WIDTHS:
        if hasattr(config, attribute):
            return frames, getattr(config, attribute)
    raise CommandError(f"the config of a {config.model_type} does not say how wide {name} is")


def _fixed_spectrogram(config: Any) -> tuple[int, int] | None:
    if not hasattr(config, "num_mel_bins"):
        return None
    if hasattr(config, "max_source_positions"):  # Whisper's, which a convolution halves
        return config.num_mel_bins, 2 * config.max_source_positions
    return (config.max_length, config.num_mel_bins) if hasattr(config, "time_stride") else None
