"""Our kernel and its peers, each as a function of (q, k, v) for a workload that it can run."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attnfuse_cli.benchmark.workloads import Workload
from attnfuse_ops import attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def ours(work: Workload, dtype: torch.dtype, backend: str = "cpu") -> Attend:
    if work.as_mask:
        return functools.partial(attention, bias=_bias(work, dtype), backend=backend)
    return functools.partial(
        attention,
        causal=work.causal,
        window=None if work.window is None else (work.window - 1, None),
        softcap=work.softcap,
        sinks=torch.linspace(-1, 3, work.heads) if work.sinks else None,
        backend=backend,
    )


def sdpa(work: Workload, dtype: torch.dtype) -> Attend | None:
    if work.softcap:
        return None
    return functools.partial(scaled_dot_product_attention, enable_gqa=True, **_masking(work, dtype))


def zentorch(work: Workload, dtype: torch.dtype) -> Attend | None:
    if work.softcap or work.training or dtype == torch.float16:
        return None
    if importlib.util.find_spec("zentorch") is None:
        return None
    importlib.import_module("zentorch")
    masking = _masking(work, dtype)
    return lambda q, k, v: torch.ops.zentorch.zentorch_sdpa(q, k, v, **masking)[0]


def flex(work: Workload, dtype: torch.dtype) -> Attend | None:
    """Compiled, on the workloads that SDPA has no fused kernel for. It leaves out the sinks."""
    if not work.softcap or work.training:
        return None
    cap = work.softcap
    blocks = create_block_mask(
        lambda b, h, i, j: _visible(work, i, j), None, None, work.q_len, work.length, "cpu"
    )
    torch.compiler.reset()  # Every workload is another shape, and would count as a recompile.
    compiled: Any = torch.compile(flex_attention, dynamic=False)

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return functools.partial(compiled, score_mod=capped, block_mask=blocks, enable_gqa=True)


PEERS = {"sdpa": sdpa, "zentorch": zentorch, "flex": flex}


def _masking(work: Workload, dtype: torch.dtype) -> dict[str, Any]:
    """In the terms of torch's SDPA."""
    if work.as_mask or work.window:
        return {"attn_mask": _bias(work, dtype)}
    return {"is_causal": work.causal}


def _visible(work: Workload, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < (work.window or work.length))


def _bias(work: Workload, dtype: torch.dtype) -> Tensor:
    j = torch.arange(work.length)
    hidden = ~_visible(work, j[:, None], j)[None, None]
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
