"""Layers for transformers' `DynamicCache` that copy only a step's new tokens.

`TransformersCache` keeps its shapes fixed, for compilers. These keep `DynamicCache`'s behaviour
instead: `keys` and `values` are plain tensors of the tokens so far, which any model may compute
with, slice or replace. They are views of longer tensors, and a step writes just past their end.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# Room for an eighth more tokens, and this many besides, so that moving adds a constant to a step.
_SPARE_TOKENS = 64
# Below this many elements, one concatenation takes less time than a slice, a copy and a slice.
_LEAST_ELEMENTS = 2**16


class _Room:
    """The memory behind a layer's keys, or behind its values."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None

    def extended(self, held: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([held, new], dim=-2)`."""
        if held.shape == (0,):  # as transformers starts a layer. A prompt needs room after it too.
            held = held.new_empty(*new.shape[:-2], 0, new.shape[-1])
        if not _may_write(held, new):
            self.memory = None
            return torch.cat([held, new], dim=-2)
        old, added = held.shape[2], new.shape[2]
        start = self._start_of(held, old + added)
        if self.memory is None or start is None:
            batch, heads, _, head_dim = held.shape
            start, self.memory = 0, held.new_empty(batch, heads, _room_for(old + added), head_dim)
            self.memory.narrow(2, 0, old).copy_(held)
        self.memory.narrow(2, start + old, added).copy_(new)
        return self.memory.narrow(2, start, old + added)

    def reordered(self, held: Tensor, rows: Tensor) -> Tensor:
        """`held[rows]`, with room after it, or the next step would copy it all again."""
        if not _may_write(held, held):
            self.memory = None
            return held.index_select(0, rows)
        _, heads, length, head_dim = held.shape
        self.memory = held.new_empty(len(rows), heads, _room_for(length), head_dim)
        return torch.index_select(held, 0, rows, out=self.memory.narrow(2, 0, length))

    def _start_of(self, held: Tensor, length: int) -> int | None:
        """The token of the memory at which `held` starts. None unless it can grow there."""
        memory = self.memory
        if memory is None or held.stride() != memory.stride():
            return None
        batch, heads, room, head_dim = memory.shape
        start, rest = divmod(held.data_ptr() - memory.data_ptr(), head_dim * memory.itemsize)
        is_a_slice = (
            not rest and start >= 0 and held.shape == (batch, heads, held.shape[2], head_dim)
        )
        is_writable = torch.is_inference_mode_enabled() or not memory.is_inference()
        # A window, or a crop, may have left most of the memory unused.
        fits = start + length <= room <= 2 * _room_for(length)
        return start if is_a_slice and is_writable and fits else None


def _room_for(length: int) -> int:
    return length + length // 8 + _SPARE_TOKENS


def _may_write(held: Tensor, new: Tensor) -> bool:
    """Autograd and tracers need new tensors. For a mismatch, `cat` promotes or raises."""
    return (
        not torch.compiler.is_compiling()
        and held.numel() + new.numel() >= _LEAST_ELEMENTS
        and not (torch.is_grad_enabled() or torch.jit.is_tracing())
        and type(held) is type(new) is Tensor
        and (held.is_cpu or held.is_cuda)
        and (held.dtype, held.device, held.dim()) == (new.dtype, new.device, 4)
        and new.shape == (*held.shape[:2], new.shape[-2], held.shape[3])
    )


class GrowingLayer(DynamicLayer):
    """It has no `__init__` of its own, so that a `DynamicLayer` can become one."""

    keys: Tensor
    values: Tensor

    @functools.cached_property
    def rooms(self) -> tuple[_Room, _Room]:
        return _Room(), _Room()

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = self.rooms[0].extended(self.keys, key_states)
        self.values = self.rooms[1].extended(self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.get_seq_length() > 0:
            rows = beam_idx.to(self.keys.device)
            self.keys = self.rooms[0].reordered(self.keys, rows)
            self.values = self.rooms[1].reordered(self.values, rows)

    def reset(self) -> None:
        super().reset()
        self.rooms = _Room(), _Room()

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not share memory that is yet to be written, nor a pickle hold it."""
        state: dict[str, Any] = vars(self) | {"rooms": (_Room(), _Room())}
        for name, room in zip(("keys", "values"), self.rooms, strict=True):
            if room.memory is not None:
                state[name] = state[name].clone()
        return state


class GrowingWindowLayer(GrowingLayer, DynamicSlidingWindowLayer):
    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        added, kept = key_states.shape[-2], self.sliding_window - 1
        self.cumulative_length += added
        # While it records, transformers keeps the tokens that a `crop` may bring back into view.
        if getattr(self, "record_past", False):
            return keys[:, :, -kept - added :], values[:, :, -kept - added :]
        self.keys, self.values = keys[:, :, -kept:], values[:, :, -kept:]
        return keys, values
