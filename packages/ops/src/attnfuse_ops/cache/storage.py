"""Turns tokens into what a cache stores, and back.

With 8 bits, each token of each head has a scale that takes its largest magnitude to the format's.

Keys often share a large part, such as a bias, which would use up those bits. So each sequence has a
center for each head, and a key that lies near it is stored as its difference from the center, with
a negative scale to say so. Each key chooses for itself, so a poor center makes nothing worse. A
center is set by the step that finds its sequence empty, and stays while any token may depend on it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core import Tensors, as_bhsd
from attnfuse_core.bookkeeping import CENTER_GAIN, FIRST_CENTER_TOKEN, LARGEST_STORED
from attnfuse_core.call import FLOATS, HALVES, QUANTIZED
from attnfuse_core.fp8 import with_center
from attnfuse_core.store import Store

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def can_store(dtype: torch.dtype, storage: torch.dtype) -> bool:
    return dtype in FLOATS if storage in QUANTIZED else storage in HALVES and dtype == torch.float32


def check_storage(dtype: torch.dtype, storage: torch.dtype) -> None:
    if not can_store(dtype, storage):
        raise TypeError(
            "storage must be torch.int8 or torch.float8_e4m3fn under a wider dtype, or "
            f"torch.bfloat16 or torch.float16 under torch.float32, got {storage!r} under {dtype}"
        )


def first_centers(new: Tensors, layout: str, counts: Tensor) -> Tensor:
    """[B, Hkv, D], for sequences that start with `counts` of the new keys."""
    wanted = torch.arange(FIRST_CENTER_TOKEN, FIRST_CENTER_TOKEN + 3, device=counts.device)
    at = wanted[:, None].minimum(counts - 1).clamp(min=0)
    if new.cu_seqlens_kv is None:
        rows = torch.arange(len(counts), device=counts.device)
        samples = as_bhsd(new.k, layout)[rows, :, at]
    else:
        samples = new.k[(new.cu_seqlens_kv[:-1] + at).clamp(0, new.k.shape[0] - 1)]
    a, b, c = samples.float().nan_to_num(0, 0, 0).unbind()
    return c.clamp(a.minimum(b), a.maximum(b))


def encoded(store: Store, k: Tensor, v: Tensor, centers: Tensor | None) -> Sequence[Tensor]:
    """What goes in each of `store.pools`. `centers` broadcast to k."""
    storage = store.keys.dtype
    if store.key_scales is None:
        return (k, v) if k.dtype == storage else (k.to(storage), v.to(storage))
    k, v = k.float(), v.float()
    k_scale, v_scale = _scales(k, storage), _scales(v, storage)
    if centers is not None:
        finer = _scales(relative := k - centers, storage)
        is_near = finer * CENTER_GAIN < k_scale
        k, k_scale = relative.where(is_near, k), finer.neg_().where(is_near, k_scale)
    return _rounded(k / k_scale, storage), _rounded(v / v_scale, storage), k_scale, v_scale


def decoded(
    stored: Sequence[Tensor], centers: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The keys and values that parts of `Store.pools` stand for."""
    k, v, *scales = stored
    if scales:
        k, v = k.float() * scales[0], v.float() * scales[1]
    if centers is not None:
        k = with_center(k, scales[0], centers)
    return k.to(dtype), v.to(dtype)


def _scales(x: Tensor, storage: torch.dtype) -> Tensor:
    """A row that is not finite gets a scale that is not, so it reads as NaN."""
    largest = x.abs().amax(-1, keepdim=True)
    return largest.mul_(1 / LARGEST_STORED[storage]).clamp_(min=_LEAST_SCALE)


def _rounded(x: Tensor, storage: torch.dtype) -> Tensor:
    return (x if storage.is_floating_point else x.round_()).to(storage)
