"""`KVCache` as a transformers `Cache`."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin

from attnfuse_core import UnsupportedError
from attnfuse_ops import attention
from attnfuse_ops.cache import KVCache

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


class TransformersCache(Cache):
    """A `KVCache` for each layer of a model. A step copies its new tokens and nothing else.

    Its shapes never change, so it compiles once. Under `attn_implementation="attnfuse"`, a step's
    time follows the tokens held, and not `max_len`.

    Args:
        config: The model's.
        max_len: How many tokens a sequence may reach, padding included. The batch size, dtype and
            device are those of the first step.
    """

    def __init__(self, config: PreTrainedConfig, max_len: int) -> None:
        config = config.get_text_config(decoder=True)
        if others := set(getattr(config, "layer_types", None) or ()).difference(_LAYER_TYPES):
            raise UnsupportedError(f"TransformersCache has no layers of type {sorted(others)}")
        super().__init__(layers=[_Layer(max_len) for _ in range(config.num_hidden_layers)])


class _Layer(CacheLayerMixin):
    """Models may work on what `update` returns, so it appends there, and returns the whole room.

    All sequences are equally long: transformers keeps padding in a cache, and masks it.
    """

    is_compileable = is_croppable = True
    is_sliding = False
    held: KVCache

    def __init__(self, max_len: int) -> None:  # The base would set `keys` and `values`.
        self.max_cache_len, self.is_initialized = max_len, False

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self.held.keys[:, :, : self.max_cache_len] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.held.values[:, :, : self.max_cache_len] if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, heads, _, head_dim = key_states.shape
        device = key_states.device
        autocast = torch.is_autocast_enabled(device.type) and key_states.dtype != torch.float64
        self.held = KVCache(
            self.batch_size,
            self.max_cache_len,
            heads,
            head_dim,
            v_head_dim=value_states.shape[3],
            dtype=torch.get_autocast_dtype(device.type) if autocast else key_states.dtype,
            device=device,
        )
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if (batch := key_states.shape[0]) != self.batch_size:
            raise ValueError(f"the cache holds {self.batch_size} sequences, got a batch of {batch}")
        no_queries = key_states.narrow(2, 0, 0)
        attention(no_queries, key_states, value_states, cache=self.held)
        store = self.held._store()
        return store.keys.narrow(2, 0, store.max_len), store.values.narrow(2, 0, store.max_len)

    def get_seq_length(self) -> Any:
        """A tensor, as from transformers' static cache: a number would be compiled in."""
        return self.held.lengths[0].clone() if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        if self.is_initialized:
            self.held.reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.held.reorder(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """transformers counts them in negative numbers."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the tokens to remove, got {tokens_to_remove}")
        if self.is_initialized:
            self.held.rollback(-tokens_to_remove)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """The batch changes size, so the layer moves to new memory."""
        if self.is_initialized:
            length = int(self.held.lengths[0])
            kept = [x[indices, :, :length] for x in (self.held.keys, self.held.values)]
            self.is_initialized = False
            self.update(*kept)
