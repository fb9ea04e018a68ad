"""`KVCache` as a transformers `Cache`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin

from attnfuse_core import UnsupportedError, require
from attnfuse_core.contents import is_traced
from attnfuse_hf.held import CacheView, LazyStates
from attnfuse_ops import attention
from attnfuse_ops.cache import KVCache

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# In assisted decoding, a step with both a prompt and a draft does not say where the draft starts.
# We assume a draft of at most this many tokens, or as many as `generate` announced.
_USUAL_DRAFT_LIMIT = 256


class TransformersCache(Cache):
    """A `KVCache` for each layer of a model. A step copies its new tokens and nothing else.

    Its shapes never change, so it compiles once. Under `attn_implementation="attnfuse"`, a step's
    time follows the tokens held, and not `max_len`. Assisted decoding adds room for its drafts.

    Import it from `attnfuse.hf`. It can be iterated, reset and pickled like a `DynamicCache`. For
    an encoder-decoder, pass `EncoderDecoderCache(TransformersCache(...), DynamicCache())`.

    Args:
        config: The model's configuration.
        max_len: How many tokens a sequence may reach, padding included. The batch size, dtype and
            device are those of the first step.
        storage: The dtype in which to keep keys and values, as for `KVCache`.
        max_rollback: How many tokens a layer with a sliding window keeps behind it. A `crop` that
            goes further back raises. With `max_len`, every token is kept.
    """

    layers: list["_Layer"]  # type: ignore[assignment]

    def __init__(
        self,
        config: PreTrainedConfig,
        max_len: int,
        *,
        storage: torch.dtype | None = None,
        max_rollback: int = 64,
    ) -> None:
        config = config.get_text_config(decoder=True)
        if others := set(getattr(config, "layer_types", None) or ()).difference(_LAYER_TYPES):
            raise UnsupportedError(f"TransformersCache has no layers of type {sorted(others)}")
        if type(max_rollback) is not int or max_rollback < 0:
            raise ValueError(f"max_rollback must be an int of 0 or more, got {max_rollback!r}")
        windows = _sliding_windows(config)
        super().__init__(layers=[_Layer(max_len, storage, x, max_rollback) for x in windows])

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        """As from `DynamicCache`: each layer's keys and values in use, and its sliding window."""
        for layer in self.layers:
            (keys, values), window = layer.in_use(), layer.sliding_window
            yield keys, values, None if window is None else torch.tensor(window)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """`generate` asks this before each step, and outside compiled code, so layers grow here."""
        if not is_traced() and query_length > 1:
            for layer in self.layers:
                layer.make_room_for_draft(query_length)
        return super().get_mask_sizes(query_length, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Crops the layers with a window first, since only they can refuse."""
        for layer in sorted(self.layers, key=lambda layer: not layer.is_sliding):
            layer.crop(tokens_to_remove)


def _sliding_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's window, as in `DynamicCache`, except that chunked layers have none."""
    windows: list[int | None] = [None] * config.num_hidden_layers
    if getattr(config, "attention_chunk_size", None) is None:
        for index, layer in enumerate(DynamicCache(config=config).layers[: len(windows)]):
            windows[index] = getattr(layer, "sliding_window", None)
    return windows


class _Layer(CacheLayerMixin):
    """One layer. Models may compute with what `update` returns, so it returns all `max_len` keys.

    All sequences are equally long: transformers keeps padding in a cache, and masks it.
    """

    is_compileable = is_croppable = True
    held: KVCache
    # Older pickles lack these.
    storage: torch.dtype | None = None
    sliding_window: int | None = None
    max_rollback = 0
    was_reset = False
    record_past = False  # Whether steps may hold drafts. transformers turns it off by this name.
    draft_limit = 0
    draft_room = 0  # what has been added to both `max_cache_len` and `max_rollback`

    def __init__(  # The base would set `keys` and `values`.
        self, max_len: int, storage: torch.dtype | None, window: int | None, max_rollback: int
    ) -> None:
        self.max_cache_len, self.is_initialized = max_len, False
        self.storage, self.sliding_window, self.max_rollback = storage, window, max_rollback

    @property
    def is_sliding(self) -> bool:
        """Whether it drops old tokens. It keeps them all if dropping would save no memory."""
        window = self.sliding_window
        return window is not None and window + self.max_rollback < self.max_cache_len

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._full_length(0) if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._full_length(1) if self.is_initialized else None

    def in_use(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Copies of the keys and values that the next token will see. It waits for a GPU."""
        if not self.is_initialized or self.was_reset:
            return None, None
        length, window = int(self.held.lengths[0]), self.sliding_window
        return self.held._last(length if window is None else min(length, window - 1))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, device = key_states.shape[0], key_states.device.type
        autocast = torch.is_autocast_enabled(device) and key_states.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if autocast else key_states.dtype
        self.held = self._new_cache(batch, key_states, value_states, dtype)
        self.batch_size, self.is_initialized = batch, True

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **_: Any) -> None:
        """`generate` announces drafts, and in its later releases how long the first will be."""
        self.record_past = True
        self.draft_limit = max(int(recurrent_states_to_keep), _USUAL_DRAFT_LIMIT)

    def make_room_for_draft(self, queries: int) -> None:
        """All but the first token of a step may overshoot `max_len`, and may be cropped again."""
        if not self.record_past:
            return
        draft = min(queries - 1, self.draft_limit)
        if draft == queries - 1:  # A good assistant's drafts get longer and longer.
            self.draft_limit = max(self.draft_limit, 2 * draft)
        if draft <= self.draft_room:
            return
        more = max(draft - self.draft_room, self.draft_room)  # Doubling keeps copies rare.
        if self.is_initialized:
            old = self.held
            roomier = self._new_cache(self.batch_size, old.keys, old.values, old.dtype, more)
            roomier.load(old.save())
            self.held = roomier
        self.draft_room += more
        self.max_cache_len += more
        self.max_rollback += more

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        batch, _heads, queries, _head_dim = key_states.shape
        if not self.is_initialized or (batch != self.batch_size and self.was_reset):
            self.lazy_initialization(key_states, value_states)
        if batch != self.batch_size:
            raise ValueError(
                f"the cache holds {self.batch_size} sequences, got a batch of {batch}. "
                "It takes another size after reset()"
            )
        held, copies = self.held, None
        if held.window is not None and queries > max(self.max_rollback, 1):
            old_keys, old_values = held._last(held.window)
            copies = (
                torch.cat([old_keys, key_states.to(held.dtype)], dim=2),
                torch.cat([old_values, value_states.to(held.dtype)], dim=2),
            )
        no_queries = key_states.narrow(2, 0, 0)
        attention(no_queries, key_states, value_states, cache=held)
        self.was_reset = False
        if self._is_plain_tensor():
            return self._full_length(0), self._full_length(1)
        view = CacheView(held, queries, copies)
        return LazyStates(view, 0), LazyStates(view, 1)

    def get_seq_length(self) -> Any:
        """A tensor, as from `StaticCache`: Dynamo would treat an int as a constant."""
        return self.held.lengths[0].clone() if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        """Keeps the memory, which CUDA graphs point to, unless the next batch has another size."""
        self.record_past = False
        if self.is_initialized:
            self.held.reset()
            self.was_reset = True

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.held.reorder(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """transformers passes minus the number of tokens."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the tokens to remove, got {tokens_to_remove}")
        if not self.is_initialized:
            return
        if self.draft_room:
            kept, most = self.held.lengths + tokens_to_remove, self.max_cache_len - self.draft_room
            require(kept <= most, f"the cache is full: a sequence may hold {most} tokens", kept)
        self.held.rollback(-tokens_to_remove)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """The batch changes size, so the layer moves to new memory."""
        if not self.is_initialized:
            return
        old = self.held
        slots = torch.arange(self.batch_size, device=old.keys.device)[indices]
        new = self._new_cache(len(slots), old.keys, old.values, old.dtype)
        distinct, order = slots.unique(return_inverse=True)
        new.load(old.save(distinct))
        new.reorder(order)
        self.held, self.batch_size = new, len(slots)

    def _new_cache(
        self, batch: int, keys: Tensor, values: Tensor, dtype: torch.dtype, more: int = 0
    ) -> KVCache:
        """With the heads and head dims of these tensors, and room for `more` tokens of drafts."""
        options: dict[str, Any] = {"v_head_dim": values.shape[3], "storage": self.storage}
        if self.is_sliding and self.sliding_window is not None:
            # transformers' window counts the query's own key, and ours does not.
            options.update(window=self.sliding_window - 1, max_rollback=self.max_rollback + more)
        sizes = batch, self.max_cache_len + more, keys.shape[1], keys.shape[3]
        return KVCache(*sizes, dtype=dtype, device=keys.device, **options)

    def _is_plain_tensor(self) -> bool:
        return self.held.window is None and self.held.keys.dtype == self.held.dtype

    def _full_length(self, side: int) -> Tensor:
        if not self._is_plain_tensor():
            return CacheView(self.held, self.max_rollback).full_length(side)
        store = self.held._store()
        return (store.keys, store.values)[side].narrow(2, 0, store.max_len)
