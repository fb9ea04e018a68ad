"""Turns tokens into what a cache stores, and back.

With 8 bits, each token of each head has a scale that takes its largest magnitude to the format's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core.bookkeeping import LARGEST_STORED
from attnfuse_core.call import FLOATS, HALVES, QUANTIZED
from attnfuse_ops.cache.store import Store

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def can_store(dtype: torch.dtype, storage: torch.dtype) -> bool:
    return dtype in FLOATS if storage in QUANTIZED else storage in HALVES and dtype == torch.float32


def check_storage(dtype: torch.dtype, storage: torch.dtype) -> None:
    if not can_store(dtype, storage):
        raise TypeError(
            "storage must be torch.int8 or torch.float8_e4m3fn under a wider dtype, or "
            f"torch.bfloat16 or torch.float16 under torch.float32, got {storage!r} under {dtype}"
        )


def encoded(store: Store, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """What goes in each of `store.pools`."""
    storage = store.keys.dtype
    if store.key_scales is None:
        return (k, v) if k.dtype == storage else (k.to(storage), v.to(storage))
    (k, k_scale), (v, v_scale) = _quantized(k, storage), _quantized(v, storage)
    return k, v, k_scale, v_scale


def decoded(stored: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and values that parts of `Store.pools` stand for."""
    k, v, *scales = stored
    if scales:
        k, v = k.float() * scales[0], v.float() * scales[1]
    return k.to(dtype), v.to(dtype)


def _quantized(x: Tensor, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    """A row that is not finite gets a scale that is not, so it reads as NaN."""
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True).mul_(1 / LARGEST_STORED[storage])
    x = x / scale.clamp_(min=_LEAST_SCALE)
    return (x if storage.is_floating_point else x.round_()).to(storage), scale
