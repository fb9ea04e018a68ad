"""`InferenceParams`: which sequence lies in which slot of each layer's `KVCache`."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import UnsupportedError
from attnfuse_core.contents import is_readable, require
from attnfuse_core.store import pages_for
from attnfuse_ops import attention
from attnfuse_ops.cache import KVCache
from attnfuse_ops.cache.writes import Write, write_together
from attnfuse_ops.torch_private import mark_static_address
from attnfuse_te.inputs import (
    FORMATS,
    Keywords,
    batch_and_length,
    default_state_device,
    one_of,
    positive,
)
from attnfuse_te.padding import Padding, real_tokens


class InferenceParams:
    """The KV caches of a model, for `DotProductAttention(..., inference_params=...)`.

    Call `allocate_memory` once for each layer, and then `pre_step` before each pass of the model.
    A pass reads only tensors of fixed address, so compiled code and CUDA graphs stay valid.

    Args:
        max_batch_size, max_sequence_length: How many sequences there is room for, and how long.
        num_heads_kv, head_dim_k, dtype: Those of the keys. They are required.
        head_dim_v: By default `head_dim_k`.
        is_paged, total_num_pages, page_size: Draws pages from a pool, which may be smaller than
            the default of enough for every sequence to reach its full length.
        max_ctx_len: In "thd", the most tokens that one step may add to one sequence.
        qkv_format: The format of the new tokens.
        custom_cache_manager: Refused.
        device: By default the current GPU, or the CPU if there is none.

    Attributes:
        cache: The `KVCache` of each layer number.
        sequences: The length that each sequence has after this step, in the order of its batch.
        cu_seqlens_q, cu_seqlens_kv: [max_batch_size + 1] sums of its new tokens, and of all.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        if custom_cache_manager is not None:
            raise UnsupportedError(
                "custom_cache_manager is not supported: each layer has a KVCache"
            )
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
        self.max_batch_size = positive("max_batch_size", max_batch_size)
        self.max_sequence_length = positive("max_sequence_length", max_sequence_length)
        self.num_heads_kv = positive("num_heads_kv", num_heads_kv)
        self.head_dim_k = positive("head_dim_k", head_dim_k)
        self.head_dim_v = positive("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v)
        self.dtype, self.is_paged = dtype, is_paged
        self.device = default_state_device() if device is None else torch.device(device)
        self.input_qkv_format = one_of("qkv_format", qkv_format, FORMATS)
        self.max_ctx_len = max_sequence_length
        if qkv_format == "thd" and max_ctx_len is not None:
            self.max_ctx_len = positive("max_ctx_len", max_ctx_len)
        self.page_size = self.total_num_pages = None
        if is_paged:
            self.page_size = positive("page_size", page_size)
            if total_num_pages is None:
                total_num_pages = max_batch_size * pages_for(max_sequence_length, self.page_size)
            self.total_num_pages = positive("total_num_pages", total_num_pages)

        self.cache: dict[int, KVCache] = {}
        # For each row of the batch: its slot in the caches, and how many tokens it adds. Rows that
        # hold no sequence get the free slots, and add none.
        self._slots, self._new_lens = self._state(), self._state()
        self.pre_step_seqlens = self._state()
        self.cu_seqlens_q, self.cu_seqlens_kv = self._state(extra=1), self._state(extra=1)
        self._starts = self._state()  # the same lengths as `pre_step_seqlens`, by slot
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()
        self._slot_of: dict[Hashable, int] = {}
        self.reset()

    @property
    def cache_manager(self) -> "InferenceParams":
        """TE's layers look for their number in `cache_manager.cache`."""
        return self

    @property
    def batch_size(self) -> int:
        """How many sequences the last `pre_step` named."""
        return len(self.sequences)

    def allocate_memory(self, layer_number: int) -> None:
        """Makes the cache of the `DotProductAttention` that has this `layer_number`."""
        self.cache[layer_number] = KVCache(
            *(self.max_batch_size, self.max_sequence_length, self.num_heads_kv, self.head_dim_k),
            v_head_dim=self.head_dim_v,
            dtype=self.dtype,
            device=self.device,
            page_size=self.page_size,
            num_pages=self.total_num_pages,
        )

    def reset(self) -> None:
        """Forgets every sequence."""
        self.pre_step({})

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Takes `{sequence id: new tokens}` in the batch's order. An id left out has finished.

        A step that does not fit raises, and changes nothing.
        """
        added = [int(count) for count in step_dict.values()]
        before = [self.sequences.get(name, 0) for name in step_dict]
        after = [start + count for start, count in zip(before, added, strict=True)]
        self._check_step(added, after)

        kept = {name: slot for name, slot in self._slot_of.items() if name in step_dict}
        free = sorted(set(range(self.max_batch_size)) - set(kept.values()), reverse=True)
        slot_of = {name: kept[name] if name in kept else free.pop() for name in step_dict}
        writes: list[Write] = [
            (vars(self), "_slot_of", slot_of),
            (vars(self), "sequences", OrderedDict(zip(step_dict, after, strict=True))),
        ]

        slots = [*slot_of.values(), *free]
        added, before, after = (x + [0] * len(free) for x in (added, before, after))
        for state, values in (
            (self._slots, slots),
            (self._new_lens, added),
            (self.pre_step_seqlens, before),
            (self.cu_seqlens_q, [0, *accumulate(added)]),
            (self.cu_seqlens_kv, [0, *accumulate(after)]),
            (self._starts, [start for _, start in sorted(zip(slots, before, strict=True))]),
        ):
            writes.append((state, ..., torch.tensor(values, dtype=state.dtype, device="cpu")))
        write_together(writes)

    def get_seqlens_pre_step(self) -> Tensor:
        """[max_batch_size]: the position of each sequence's first new token."""
        return self.pre_step_seqlens

    def __repr__(self) -> str:
        names = ["max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "dtype"]
        names += ["head_dim_v", *(["is_paged", "total_num_pages", "page_size"] * self.is_paged)]
        return f"InferenceParams({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def _state(self, extra: int = 0) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor is read-only outside that mode.
            state = torch.zeros(self.max_batch_size + extra, dtype=torch.int32, device=self.device)
        mark_static_address(state)
        return state

    def _check_step(self, added: list[int], after: list[int]) -> None:
        if min(added, default=0) < 0:
            raise ValueError(f"step_dict must hold counts of new tokens, got {added}")
        needs = {
            "max_batch_size": len(added),
            "max_sequence_length": max(after, default=0),
            "max_ctx_len": max(added, default=0),
        }
        if self.page_size is not None:
            needs["total_num_pages"] = sum(pages_for(length, self.page_size) for length in after)
        for name, needed in needs.items():
            if needed > (limit := getattr(self, name)):
                raise ValueError(f"this step needs {name}={needed}, but the cache has {limit}")

    def _padding(self, layer_number: int, q: Tensor, layout: str, mask: Any) -> Padding:
        """How one layer's new tokens lie, by the last `pre_step`."""
        if layer_number not in self.cache:
            raise ValueError(f"inference_params needs allocate_memory({layer_number}) first")
        step: Keywords = {"cache": self.cache[layer_number], "slots": self._slots}
        if layout == "thd":
            longest = min(q.shape[0], self.max_ctx_len)
            step |= {"cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_kv": self.cu_seqlens_q}
            return Padding(layout, step | {"max_seqlen_q": longest, "max_seqlen_kv": longest})

        batch, length = batch_and_length(q, layout)
        if batch > self.max_batch_size:
            raise ValueError(f"max_batch_size is {self.max_batch_size}, got a batch of {batch}")
        lens = self._new_lens[:batch]
        step["slots"] = self._slots[:batch]
        mask = mask if length > 1 else None  # One token has no side for padding to be on.
        whole = is_readable(lens) and self.batch_size == batch and lens.tolist() == [length] * batch
        if whole and mask is None:
            return Padding(layout, step)  # Without lengths, the cache takes a faster path.
        rule = "query_layer must have a row for each sequence of pre_step"
        require(self._new_lens[batch:] == 0, rule, self._new_lens)
        order = None
        if mask is not None:
            of_queries = mask[0] if isinstance(mask, (tuple, list)) else mask
            counts, order = real_tokens(of_queries, q, layout)
            rule = "attention_mask must keep the tokens that pre_step counts"
            require(counts == lens, rule, counts)
        return Padding(layout, step | {"q_lens": lens, "kv_lens": lens}, order, order)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **features: Any) -> Any:
        """Attends, after rewinding the layer's cache to the lengths that `pre_step` recorded.

        That empties the slots of finished sequences, and lets the same step run twice.
        """
        lengths = features["cache"].lengths
        rule = "each layer must run after each pre_step, but this one's cache is behind"
        require(lengths >= self._starts, rule, lengths)
        lengths.copy_(self._starts)
        return attention(q, k, v, **features)
