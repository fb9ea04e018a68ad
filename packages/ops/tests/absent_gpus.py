"""Prints which kernel each way of calling SDPA runs on GPUs that are not here.

It runs with a stub of the CUDA runtime preloaded. That describes one chip for each device, so
torch's real rules choose. A call ends as it reaches its kernel.
"""

import functools
import json
import multiprocessing
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuse_ops
from attnfuse_ops.runtime.adapters import Candidate

NO_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Heads, KV heads, queries, keys, head dim, and what else the call has.
CALLS = {
    "prefill": (32, 8, 900, 900, 128, {"is_causal": True, "enable_gqa": True}),
    "decode": (32, 8, 1, 901, 128, {"enable_gqa": True}),
    "BERT training": (12, 12, 128, 128, 64, {"dropout_p": 0.1, "trains": True}),
    "ViT": (12, 12, 197, 197, 64, {"dtype": torch.float32}),
    "padded batch": (12, 12, 100, 100, 64, {"is_padded": True}),
    "cuDNN off": (12, 12, 512, 512, 64, {"kernels": NO_CUDNN}),
    "efficient alone": (12, 12, 512, 512, 64, {"kernels": NO_CUDNN[1]}),
    "five axes": (8, 8, 512, 512, 64, {"has_five_axes": True}),
}


class Reached(BaseException):
    pass


def stop_at(kernel, *_, **__):
    raise Reached(kernel)


def outcome(attend, heads, kv_heads, q_len, kv_len, dim, more):
    more = dict(more)
    new = {"dtype": more.pop("dtype", torch.bfloat16), "requires_grad": more.pop("trains", False)}
    q = torch.empty(2, q_len, heads, dim, device="cuda", **new).transpose(1, 2)
    k = torch.empty(2, kv_heads, kv_len, dim, device="cuda", **new)
    if more.pop("is_padded", False):
        more["attn_mask"] = torch.empty(2, 1, 1, kv_len, dtype=torch.bool, device="cuda")
    if more.pop("has_five_axes", False):
        q, k = q[None], k[None]
    allowed = more.pop("kernels", [*NO_CUDNN, SDPBackend.CUDNN_ATTENTION])
    try:
        with sdpa_kernel(allowed):
            attend(q, k, k, **more)
    except Reached as reached:
        return str(reached)


def activated(*args, **kwargs):
    with attnfuse_ops.activate():
        return sdpa(*args, **kwargs)


WAYS = {"stock": sdpa, "activated": activated, "drop-in": attnfuse_ops.scaled_dot_product_attention}


def table_of(device):
    torch.cuda.set_device(device)
    table = {
        name: {way: outcome(attend, *call) for way, attend in WAYS.items()}
        for name, call in CALLS.items()
    }
    return "sm{}{}".format(*torch.cuda.get_device_capability()), table


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    for kernel in ("flash", "efficient", "cudnn"):
        op = f"_scaled_dot_product_{kernel}_attention"
        library.impl(op, functools.partial(stop_at, kernel), "CUDA")
    library.impl("bmm", functools.partial(stop_at, "math"), "CUDA")
    Candidate.forward = functools.partial(stop_at, "attnfuse")
    # torch orders its kernels once in a process, for the chip of the first call.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        json.dump(dict(pool.map(table_of, range(5), chunksize=1)), sys.stdout)
