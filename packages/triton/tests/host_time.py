"""Prints the host time of warm calls on the stub driver: python -m packages.triton.tests.host_time

It leaves out the time inside the driver and torch's CUDA calls, and allocates on the CPU.
"""

import itertools
import timeit

import torch
import triton

import attnfuse_triton
from attnfuse_core import Options, Tensors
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


def microseconds(calls):
    """Of a forward, going round these calls."""
    turns = itertools.cycle(calls)
    times = timeit.repeat(lambda: attnfuse_triton.forward(*next(turns)), number=20, repeat=500)
    return 1e6 * min(times) / 20


if __name__ == "__main__":
    with stub_gpu():
        for name, calls in {
            "prefill, through descriptors": [call(64, 4096)],
            "decode, with a merge": [call(1, 4096)],
            "paged decode, with a merge": [call(1, 4096, page_size=16)],
            "decode, at a new length": [call(1, n) for n in range(40, 1200)],
        }.items():
            print(f"Triton {triton.__version__}, {name}: {microseconds(calls):.0f} µs")
