"""Puts our layers in the cache that `generate` makes when it is given none."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnfuse_hf.beams import mark_beams
from attnfuse_hf.growing import GrowingLayer, GrowingWindowLayer
from attnfuse_hf.torch_private import wrap_making_of_caches

# A model asks for them by having this attribute.
USES_OUR_LAYERS = "attnfuse_cache_layers"
_GROWING: dict[type, type] = {
    DynamicLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingWindowLayer,
}


class CrossAttentionLayer(DynamicLayer):
    """Skips a reordering that would only exchange equal rows.

    That is all that beam search does, once its first step has copied each sequence's first beam.
    """

    keys: Tensor
    values: Tensor
    # The keys and values as last reordered, and the row that each of their rows first was.
    reordered: tuple[Tensor, Tensor, list[int]] | None = None

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self.get_seq_length():
            return
        last = self.reordered
        is_known = last is not None and last[0] is self.keys and last[1] is self.values
        before = last[2] if last and is_known else [*range(len(self.keys))]
        origins = [before[row] for row in beam_idx.tolist()]
        if origins != before:
            super().reorder_cache(beam_idx)
            self.reordered = self.keys, self.values, origins
            mark_beams(self.keys, origins)
            mark_beams(self.values, origins)

    def reset(self) -> None:
        super().reset()
        self.reordered = None


def caches_keys(config: PreTrainedConfig) -> bool:
    """Whether `generate`'s cache for such a model has any layer that we would replace."""
    try:
        return any(type(layer) in _GROWING for layer in DynamicCache(config=config).layers)
    except (AttributeError, KeyError, ValueError):  # The model makes a cache of its own.
        return False


@functools.cache
def watch_default_caches() -> None:
    """From now on, `generate` gives our layers to any model that asks for them."""
    wrap_making_of_caches(_replace_layers)


def _replace_layers(model: torch.nn.Module, settings: GenerationConfig, cache: object) -> None:
    """The cache is new and empty. Layers of other kinds, such as recurrent ones, stay."""
    if USES_OUR_LAYERS not in vars(model) or settings.cache_implementation is not None:
        return
    if type(cache) is EncoderDecoderCache:
        _replace(cache.cross_attention_cache, {DynamicLayer: CrossAttentionLayer})
        cache = cache.self_attention_cache
    _replace(cache, _GROWING)


def _replace(cache: object, kinds: dict[type, type]) -> None:
    if type(cache) is not DynamicCache:
        return
    for layer in cache.layers:
        layer.__class__ = kinds.get(type(layer), type(layer))
