"""FP8 inputs: each of q, k and v holds E4M3 values, and stands for them times a scale."""

import torch
from torch import Tensor

from attnfuse_core.call import Tensors

FP8 = torch.float8_e4m3fn


def dequantized(tensors: Tensors, descale: Tensor, dtype: torch.dtype) -> Tensors:
    """The call that an FP8 call stands for. `descale` holds the three scales, in float32."""
    q, k, v = (x.float().mul_(descale[n]).to(dtype) for n, x in enumerate(tensors[:3]))
    return tensors._replace(q=q, k=k, v=v)


def stand_ins(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Shaped like `dequantized`'s result, with nothing behind q, k and v."""
    q, k, v = (x.new_empty((), dtype=dtype).expand(x.shape) for x in tensors[:3])
    return tensors._replace(q=q, k=k, v=v)
