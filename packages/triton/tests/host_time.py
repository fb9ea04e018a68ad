"""Prints the host time of warm calls on the stub driver: python -m packages.triton.tests.host_time

It leaves out the time inside the driver and torch's CUDA calls, and allocates on the CPU.
"""

import itertools
import timeit

import torch
import triton

import attnfuse_ops
import attnfuse_triton
from attnfuse_core import Options, Tensors
from packages.triton.tests.serving import serving_the_cpu
from packages.triton.tests.stub_driver import problem_of, stub_gpu


def call(q_len, kv_len, page_size=None):
    q = torch.empty(1, 8, q_len, 128, dtype=torch.bfloat16)
    k = q.new_empty(1, 2, kv_len, 128)
    tensors = Tensors(q, k, k)
    if page_size:
        pool = q.new_empty(kv_len // page_size, 2, page_size, 128)
        table = torch.zeros(1, len(pool), dtype=torch.int32)
        tensors = Tensors(q, pool, pool, kv_lens=table[0, :1], page_table=table)
    return problem_of(tensors, Options(causal=True)), tensors


def forwards(calls):
    turns = itertools.cycle(calls)
    return lambda: attnfuse_triton.forward(*next(turns))


def cached_step(**paging):
    q, k, v = (torch.empty(1, heads, 1, 128, dtype=torch.bfloat16) for heads in (8, 2, 2))
    cache = attnfuse_ops.KVCache(1, 4096, 2, 128, dtype=q.dtype, **paging)
    return lambda: attnfuse_ops.attention(q, k, v, cache=cache, causal=True, backend="triton")


def report(name, function):
    seconds = min(timeit.repeat(function, number=20, repeat=500)) / 20
    print(f"Triton {triton.__version__}, {name}: {1e6 * seconds:.0f} µs")


if __name__ == "__main__":
    with stub_gpu():
        for name, calls in {
            "prefill, through descriptors": [call(64, 4096)],
            "decode, with a merge": [call(1, 4096)],
            "paged decode, with a merge": [call(1, 4096, page_size=16)],
            "decode, at a new length": [call(1, n) for n in range(40, 1200)],
        }.items():
            report(name, forwards(calls))
    with serving_the_cpu(keeps_books=True):
        report("a cache's step, through attention", cached_step())
        report("a paged cache's step, through attention", cached_step(page_size=16))
