"""Each of our backends and each of torch's, as a function of (q, k, v)."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from attnfuse_cli.benchmark import contenders as shared
from attnfuse_cli.benchmark.contenders import Attend
from attnfuse_ops import installed_backends
from tools.gpu.workloads import DEVICE, DTYPE, GpuWorkload

# The math backend is left out: its score matrix would not fit.
SDPA = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def contenders(work: GpuWorkload) -> dict[str, Attend]:
    skipped = ["reference", *(["cpu"] if DEVICE.type == "cuda" else [])]
    backends = [name for name in installed_backends() if name not in skipped]
    entrants = {f"attnfuse {name}": ours(work, name) for name in backends}
    with DEVICE:  # for its mask
        if not work.sinks and (sdpa := shared.sdpa(work, DTYPE)):
            entrants |= dict.fromkeys(SDPA, sdpa)
    if work.variant != "host":
        entrants["flex"] = _flex(work)
    return entrants


def setting(name: str) -> Any:
    """The context that a contender runs in. Entering it is no part of the time."""
    return sdpa_kernel(SDPA.get(name, [*SDPA.values(), SDPBackend.MATH]))


def ours(work: GpuWorkload, backend: str) -> Attend:
    return functools.partial(shared.ours(work, DTYPE, backend), sinks=_sinks(work))  # type: ignore[call-arg]


def _flex(work: GpuWorkload) -> Attend:
    """Unlike the CPU's, it trains and has the sinks."""
    cap, sinks, blocks = work.softcap, _sinks(work), None
    capped = None if cap is None else lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if work.causal:
        sizes = None, None, work.q_len, work.length
        blocks = create_block_mask(lambda b, h, i, j: shared._visible(work, i, j), *sizes, DEVICE)
    options: dict[str, Any] = {"score_mod": capped, "block_mask": blocks, "enable_gqa": True}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, **options)
        out, aux = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)

    return torch.compile(attend, dynamic=False, fullgraph=True)


def _sinks(work: GpuWorkload) -> Tensor | None:
    """Large enough to show in the check of a result, even beside thousands of keys."""
    return torch.linspace(4, 9, work.heads, device=DEVICE) if work.sinks else None
