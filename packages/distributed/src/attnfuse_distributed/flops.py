"""What `FlopCounterMode` counts for one rank: its queries against the keys of every rank."""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from attnfuse_core import Options, Tensors
from attnfuse_core.call import RESULTS
from attnfuse_ops.library import flops


def _forward(*inputs: Any, size: int, layout: str = "bhsd", **_: Any) -> int:
    return size * flops.count(Tensors(*inputs[:3]), Options(layout), backward=False)


def _backward(*inputs: Any, size: int, layout: str = "bhsd", **_: Any) -> int:
    qkv = inputs[len(RESULTS) :][:3]
    return size * flops.count(Tensors(*qkv), Options(layout), backward=True)


register_flop_formula(torch.ops.attnfuse.context_parallel_forward, get_raw=True)(_forward)
register_flop_formula(torch.ops.attnfuse.context_parallel_backward, get_raw=True)(_backward)
