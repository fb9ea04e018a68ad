"""The self-attentions of a running step, each with a cache that grows by itself."""

import contextvars
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_ops import KVCache, attention

Term = Tensor | None

_SPARE_TOKENS = 64  # that a cache has room for, and that one with a window can take back


class LayerOptions(NamedTuple):
    """One self-attention's options."""

    layout: str
    scale: float | None
    softcap: float | None
    window: int | None


class Layer:
    def __init__(self, site: LayerOptions, storage: torch.dtype | None, last: int) -> None:
        self.site, self.storage, self.last = site, storage, last
        self._window = None if site.window is None else (site.window, 0)
        self.cache: KVCache | None = None
        self.length = self._room = 0
        self._token_dim = site.layout.index("s")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Term, sinks: Term, alibi: Term
    ) -> Tensor:
        self.length += k.shape[self._token_dim]
        if self.length > self._room:
            self._grow(k, v)
        layout, scale, softcap, _ = self.site
        out: Tensor = attention(
            q, k, v, layout=layout, scale=scale, causal=True, window=self._window, softcap=softcap,
            bias=bias, alibi=alibi, sinks=sinks, cache=self.cache,
        )  # fmt: skip
        return out

    def shorten(self, length: int) -> bool:
        """False if its window has moved on too far."""
        assert self.cache is not None
        dropped = 0 if self.cache.dropped is None else int(self.cache.dropped.max())
        if dropped and length - dropped < (self.site.window or 0):
            return False
        self.cache.rollback(self.length - length)
        self.length = length
        return True

    def reorder(self, parents: Tensor, stride: int) -> None:
        """The cache's batch may have heads folded in. `stride` is that of the model's batch."""
        assert self.cache is not None
        rows = torch.arange(self.cache.batch, device=parents.device)
        self.cache.reorder(rows.view(-1, len(parents), stride)[:, parents].flatten())

    def _grow(self, k: Tensor, v: Tensor) -> None:
        """By half, so that copying adds a constant to each token's cost."""
        room, window = self.length * 3 // 2 + _SPARE_TOKENS, self.site.window
        batch, heads = (k.shape[self.site.layout.index(axis)] for axis in "bh")
        rollback = self.last + _SPARE_TOKENS
        is_bounded = window is not None and window + rollback < room
        larger = KVCache(
            *(batch, room, heads, k.shape[3]),
            v_head_dim=v.shape[3],
            dtype=k.dtype,
            device=k.device,
            storage=self.storage,
            window=window if is_bounded else None,
            max_rollback=rollback if is_bounded else 0,
        )
        if self.cache is not None:
            larger.load(self.cache.save())
        self.cache, self._room = larger, room


running_layers = contextvars.ContextVar[list[Layer]]("running_layers")


def _attend(
    site: int, q: Tensor, k: Tensor, v: Tensor, bias: Term, sinks: Term, alibi: Term
) -> Tensor:
    return running_layers.get()[site].attend(q, k, v, bias, sinks, alibi)


# Compiled code sees no cache, or it would be compiled again whenever one grows.
_opaque = torch.library.custom_op(
    "attnfuse_inductor::attend", _attend, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_opaque.register_fake(lambda site, q, k, v, *terms: q.new_empty(*q.shape[:3], v.shape[3]))


def attend(*arguments: Any) -> Any:
    """What a step calls in place of a self-attention."""
    return (_opaque if torch.compiler.is_dynamo_compiling() else _attend)(*arguments)
