"""Each of our backends and each of torch's, as a function of (q, k, v)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnfuse
from attnfuse_ops import installed_backends
from tools.gpu.workloads import Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# The math backend is left out: its score matrix would not fit.
SDPA = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def contenders(work: Workload, device: torch.device) -> dict[str, Attend]:
    skipped = ["reference", *(["cpu"] if device.type == "cuda" else [])]
    backends = [name for name in installed_backends() if name not in skipped]
    entrants = {f"attnfuse {name}": ours(work, device, name) for name in backends}
    if work.variant not in ("softcap", "sinks"):
        entrants |= dict.fromkeys(SDPA, _sdpa(work, device))
    if work.variant != "host":
        entrants["flex"] = _flex(work, device)
    return entrants


def setting(name: str) -> Any:
    """The context that a contender runs in. Entering it is no part of the time."""
    return sdpa_kernel(SDPA.get(name, [*SDPA.values(), SDPBackend.MATH]))


def ours(work: Workload, device: torch.device, backend: str) -> Attend:
    return functools.partial(
        attnfuse.attention,
        causal=work.causal,
        window=work.window and (work.window - 1, None),  # type: ignore[arg-type]
        softcap=work.softcap,
        sinks=_sinks(work, device),
        backend=backend,
    )


def _sdpa(work: Workload, device: torch.device) -> Attend:
    masking: dict[str, Any] = {"is_causal": work.causal}
    if work.window:
        j = torch.arange(work.length, device=device)
        hidden = ~_visible(work, j[:, None], j)
        zeros = torch.zeros_like(hidden, dtype=torch.bfloat16)
        masking = {"attn_mask": zeros.masked_fill(hidden, -torch.inf)}
    grouped = work.heads != work.kv_heads
    return functools.partial(scaled_dot_product_attention, enable_gqa=grouped, **masking)


def _flex(work: Workload, device: torch.device) -> Attend:
    cap, sinks, blocks = work.softcap, _sinks(work, device), None
    capped = None if cap is None else lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if work.causal:
        blocks = create_block_mask(
            lambda b, h, i, j: _visible(work, i, j), None, None, work.q_len, work.length, device
        )
    options: dict[str, Any] = {"score_mod": capped, "block_mask": blocks, "enable_gqa": True}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, **options)
        out, aux = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)

    return torch.compile(attend, dynamic=False, fullgraph=True)


def _visible(work: Workload, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < work.window) if work.window else j <= i


def _sinks(work: Workload, device: torch.device) -> Tensor | None:
    return torch.linspace(4, 9, work.heads, device=device) if work.variant == "sinks" else None
