"""FP8 inputs: each of q, k and v holds E4M3 values, and stands for them times a scale."""

import torch
from torch import Tensor

from attnfuse_core.call import Tensors

FP8 = torch.float8_e4m3fn


def dequantized(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """The call that one with scales stands for, but for any `k_center`."""
    if tensors.k_scale is not None and tensors.v_scale is not None:
        k, v = tensors.k.to(dtype) * tensors.k_scale, tensors.v.to(dtype) * tensors.v_scale
        return tensors._replace(k=k, v=v, k_scale=None, v_scale=None)
    if (descale := tensors.descale) is None:
        return tensors
    q, k, v = (x.float().mul_(descale[n]).to(dtype) for n, x in enumerate(tensors[:3]))
    return tensors._replace(q=q, k=k, v=v, descale=None)


def with_center(k: Tensor, scales: Tensor, center: Tensor) -> Tensor:
    """Completes keys that have been multiplied by their scales: see `Tensors.k_center`."""
    return (k + center).where(scales < 0, k)


def widened(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """A call with the same result as `dequantized`, which rounds less in a narrow dtype.

    k is scaled by a power of two alone, which is exact, and q takes the rest of k's scale.
    """
    if (descale := tensors.descale) is None:
        return tensors
    power = descale[1].log2().round().exp2()
    descale = torch.stack([descale[0] * (descale[1] / power), power, descale[2]])
    return dequantized(tensors._replace(descale=descale), dtype)
