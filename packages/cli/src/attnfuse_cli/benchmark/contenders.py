"""Our backends and their peers, each as a function of (q, k, v) for a workload that it can run."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_ops
from attnfuse_cli.benchmark import runtimes
from attnfuse_cli.benchmark.runtimes import Attend
from attnfuse_cli.benchmark.timing import CPU
from attnfuse_cli.benchmark.workloads import Workload
from attnfuse_ops import attention, explain, installed_backends

# The backend that results are checked against. It is never timed: its scores would not fit.
REFERENCE = "reference"

# torch's math kernel is left out for the same reason.
_SDPA_KERNELS = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Contender(NamedTuple):
    attend: Attend
    is_ours: bool = False
    omits_sinks: bool = False
    # The context that it runs in. Entering that is no part of its time.
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def ours(work: Workload, dtype: torch.dtype, device: torch.device, backend: str) -> Contender:
    options = _our_options(work, dtype, device)
    return Contender(functools.partial(attention, **options, backend=backend), is_ours=True)


def _our_options(work: Workload, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {"softcap": work.softcap, "sinks": _sinks(work, device)}
    if work.as_mask:
        options["bias"] = _bias(work, dtype, device)
    else:
        options["causal"] = work.causal
        options["window"] = None if work.window is None else (work.window - 1, None)
    return {name: x for name, x in options.items() if x is not None and x is not False}


def sdpa(work: Workload, dtype: torch.dtype, device: torch.device) -> Contender | None:
    if work.softcap or work.sinks:
        return None
    return Contender(
        functools.partial(scaled_dot_product_attention, **_sdpa_options(work, dtype, device))
    )


def drop_in(work: Workload, dtype: torch.dtype, device: torch.device) -> Contender:
    attend = attnfuse_ops.scaled_dot_product_attention
    return Contender(functools.partial(attend, **_sdpa_options(work, dtype, device)), is_ours=True)


def zentorch(work: Workload, dtype: torch.dtype, device: torch.device) -> Contender | None:
    if work.softcap or work.sinks or work.training or dtype == torch.float16:
        return None
    if importlib.util.find_spec("zentorch") is None:
        return None
    importlib.import_module("zentorch")
    masking = _masking(work, dtype, device)
    return Contender(lambda q, k, v: torch.ops.zentorch.zentorch_sdpa(q, k, v, **masking)[0])


def flex(
    work: Workload, dtype: torch.dtype, device: torch.device, backend: str = "AUTO"
) -> Contender | None:
    """Compiled. Its CPU kernel has no backward, and no `lse` with which to apply the sinks."""
    on_cpu = device.type == "cpu"
    if on_cpu and work.training:
        return None
    cap, sinks, blocks = work.softcap, None if on_cpu else _sinks(work, device), None
    capped = None if cap is None else lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    if work.causal:
        sizes = None, None, work.q_len, work.length
        # On sm100 one program of the flash backend takes two tiles of queries.
        is_tall = backend == "FLASH" and torch.cuda.get_device_capability(device)[0] == 10
        block = 256 if is_tall else 128, 128
        blocks = create_block_mask(lambda b, h, i, j: _visible(work, i, j), *sizes, device, block)
    options: dict[str, Any] = {"score_mod": capped, "block_mask": blocks, "enable_gqa": True}
    options["kernel_options"] = {"BACKEND": backend}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, **options)
        out, aux = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)

    return Contender(torch.compile(attend, dynamic=False, fullgraph=True), omits_sinks=on_cpu)


def flash_attention_4(work: Workload, device: torch.device) -> Contender:
    """Through its own public function, with none of our code around it."""
    function = importlib.import_module("flash_attn.cute").flash_attn_func
    left = None if work.window is None else work.window - 1
    options: dict[str, Any] = {"causal": work.causal, "softcap": work.softcap or 0.0}
    options |= {"window_size": (left, left and 0), "learnable_sink": _sinks(work, device)}

    def attend(*qkv: Tensor) -> Any:
        out, _ = function(*(x.transpose(1, 2) for x in qkv), **options)
        return out.transpose(1, 2)

    return Contender(attend)


def onnxruntime(work: Workload, dtype: torch.dtype, device: torch.device) -> Contender | None:
    if not runtimes.can_run(work, dtype, "onnx", "onnxruntime"):
        return None
    return Contender(runtimes.onnx_runtime(work), setting=runtimes.with_idle_cores)


def openvino(work: Workload, dtype: torch.dtype, device: torch.device) -> Contender | None:
    if not runtimes.can_run(work, dtype, "openvino"):
        return None
    return Contender(runtimes.openvino(work), setting=runtimes.with_idle_cores)


PEERS = {peer.__name__: peer for peer in (sdpa, zentorch, flex, onnxruntime, openvino)}
_OUTSIDE_TORCH = ("onnxruntime", "openvino")  # They merge the heads themselves.


def cpu_kernel_and_peers(
    work: Workload, dtype: torch.dtype, peers: Sequence[str]
) -> dict[str, Contender]:
    """Flex is slow to compile, so it enters only where SDPA has no fused kernel."""
    own = drop_in(work, dtype, CPU) if work.way == "drop-in" else ours(work, dtype, CPU, "cpu")
    entrants = {"attnfuse": own}
    if work.softcap or work.way == "compiled":
        torch.compiler.reset()  # Every workload is another shape, and would be a recompile.
    for name in peers:
        if (name != "flex" or work.softcap) and (peer := PEERS[name](work, dtype, CPU)):
            entrants[name] = peer
    return {
        name: x if name in _OUTSIDE_TORCH else x._replace(attend=_called(x.attend, work, dtype))
        for name, x in entrants.items()
    }


def _called(attend: Attend, work: Workload, dtype: torch.dtype) -> Attend:
    """Does to any contender what `Workload.way` says."""
    if work.way == "compiled":
        return torch.compile(lambda q, k, v: attend(q, k, v), fullgraph=True)
    if work.way == "new lengths":  # Two lengths take turns.
        longer = replace(work, length=work.length + 1).inputs(dtype, CPU)[:3]
        return lambda q, k, v: (attend(*longer), attend(q, k, v))[1]
    if work.heads_inside:  # A copy, unless the output already lies so.
        return lambda q, k, v: attend(q, k, v).transpose(1, 2).contiguous().transpose(1, 2)
    return attend


def every_kernel(work: Workload, dtype: torch.dtype, device: torch.device) -> dict[str, Contender]:
    """Our backends, the default one first, then SDPA's kernels and the peers. Some will refuse."""
    chosen = explain(*work.inputs(dtype, device)[:3], **_our_options(work, dtype, device)).backend
    backends = [
        name for name in dict.fromkeys([chosen, *installed_backends()]) if name != REFERENCE
    ]
    entrants = {f"attnfuse {name}": ours(work, dtype, device, name) for name in backends}
    if peer := sdpa(work, dtype, device):
        for name, kernel in _SDPA_KERNELS.items():
            entrants[name] = peer._replace(setting=functools.partial(sdpa_kernel, kernel))
    if work.variant != "host" and (peer := flex(work, dtype, device)):
        entrants["flex"] = peer
        if device.type == "cuda" and any(metadata.distributions(name="flash-attn-4")):
            entrants["flex flash"] = flex(work, dtype, device, "FLASH") or peer
            entrants["flash-attn-4"] = flash_attention_4(work, device)
    return entrants


def _sdpa_options(work: Workload, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Only the options in use, since parsing each is a good part of a tiny call's time."""
    options = _masking(work, dtype, device) | {"enable_gqa": work.heads != work.kv_heads}
    return {name: x for name, x in options.items() if x is not False}


def _masking(work: Workload, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """In the terms of torch's SDPA."""
    if work.as_mask or work.window:
        return {"attn_mask": _bias(work, dtype, device)}
    return {"is_causal": work.causal}


def _visible(work: Workload, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < (work.window or work.length))


def _bias(work: Workload, dtype: torch.dtype, device: torch.device) -> Tensor:
    j = torch.arange(work.length, device=device)
    hidden = ~_visible(work, j[:, None], j)[None, None]
    fill = max(work.mask_fill or -torch.inf, torch.finfo(dtype).min)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, fill)


def _sinks(work: Workload, device: torch.device) -> Tensor | None:
    """Large enough to show in the check of a result, even beside thousands of keys."""
    return torch.linspace(4, 9, work.heads, device=device) if work.sinks else None
