"""Compiles a sample of variants for each architecture, without a GPU, and reads the machine code.

Set ATTNFUSE_COMPILE_ALL=1 to compile every variant for every architecture.
"""

import os
import re
from dataclasses import replace

import pytest
import torch

from attnfuse_core import Options, Tensors
from attnfuse_triton.tiles import MAX_REGISTERS, STAGES
from packages.triton.tests.ahead import (
    SHARED_MEMORY,
    compile_launch,
    disassemble,
    launches,
    occupancy,
)

TRAIN = "q,k,v"
SCALES = ("k_scale", "v_scale", "k_center")


def call(dtype, dims, lengths=(1024, 1024), terms=(), batch=1, **options):
    """A call on meta tensors. `terms` names its further tensors."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    (q_len, kv_len), (dim, v_dim) = lengths, dims
    q = empty(batch, 8, q_len, dim)
    k, v = empty(batch, 2, kv_len, dim), empty(batch, 2, kv_len, v_dim)
    further = {
        "biases": [empty(1, 8, q_len, kv_len), empty(batch, 1, q_len, kv_len)],
        "mask": empty(batch, 1, q_len, kv_len, dtype=torch.bool),
        "alibi": empty(8, dtype=torch.float32),
        "sinks": empty(8),
        "kv_lens": empty(batch, dtype=torch.int32),
        "kv_starts": empty(batch, dtype=torch.int32),
        "cu_seqlens_q": empty(5, dtype=torch.int32),
        "cu_seqlens_kv": empty(5, dtype=torch.int32),
        "page_table": empty(batch, -(-kv_len // 16), dtype=torch.int32),
        "sparse_queries": empty(batch, 1, q_len, 5, dtype=torch.int32),
        "sparse_keys": empty(batch, 1, 2, kv_len, dtype=torch.int32),
        "sparse_runs": empty(q_len + 1, 4, dtype=torch.int32),
        "seed": empty(dtype=torch.int64),
    }
    if "page_table" in terms:
        k, v = empty(kv_len, 2, 16, dim), empty(kv_len, 2, 16, v_dim)
    if "cu_seqlens_q" in terms:
        q, k, v = empty(q_len, 8, dim), empty(kv_len, 2, dim), empty(kv_len, 2, v_dim)
        options |= {"layout": "thd", "max_seqlen_q": q_len, "max_seqlen_kv": kv_len}
    if storage := options.get("kv_dtype"):
        k, v = k.to(storage), v.to(storage)
        further |= dict.fromkeys(SCALES, empty(*k.shape[:-1], 1, dtype=torch.float32))
        further["k_center"] = empty(batch, 2, dim, dtype=torch.float32)
    return Tensors(q, k, v, **{name: further[name] for name in terms}), Options(**options)


def ones():
    """Triton makes a constant of an argument that is 1, which its interpreter never does."""
    x, column = (torch.empty(2, 1, 70, n, dtype=torch.float16, device="meta") for n in (16, 1))
    slope = column[0, 0, 0]
    tensors = Tensors(x, x, x, [column, slope], alibi=slope, sinks=slope, mask=column.bool())
    window = {"window_left": 1, "window_right": 1, "align": "top_left"}
    return tensors, Options(**window, reset_after=1, return_lse=True, gradients="q,v,bias0,alibi")


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GEMMA = {"causal": True, "window_left": 255, "softcap": 30.0}
PACKED = ("cu_seqlens_q", "cu_seqlens_kv")
PAGED = ("page_table", "kv_lens")
SPARSE = ("sparse_queries", "sparse_keys", "sparse_runs")
EVERY_TERM = ("biases", "mask", "alibi", "sinks", "kv_lens", "seed")

# Each variant, and the architectures that it is compiled for by default.
VARIANTS = {
    "causal": (call(BF16, (128, 128), causal=True, gradients=TRAIN), (80, 90, 100)),
    "packed_softcap_window_sinks": (
        call(FP16, (128, 128), terms=(*PACKED, "sinks"), **GEMMA, gradients=TRAIN + ",sinks"),
        (90,),
    ),
    "everything": (
        call(BF16, (64, 64), terms=EVERY_TERM, **GEMMA, dropout=0.1, gradients=TRAIN + ",bias0"),
        (90,),
    ),
    "sparse": (call(BF16, (128, 128), terms=SPARSE, causal=True, gradients=TRAIN), (80, 90, 100)),
    "sparse_everything": (
        call(
            FP16,
            (64, 64),
            terms=(*SPARSE, "biases", "alibi", "sinks", "kv_lens", "seed"),
            **GEMMA,
            dropout=0.1,
            gradients=TRAIN + ",bias0",
        ),
        (90,),
    ),
    "sparse_decode": (call(BF16, (128, 128), (4, 4096), (*SPARSE, *PAGED)), (80, 90, 100)),
    "two_biases": (call(FP16, (128, 128), terms=("biases",)), (80, 100)),
    "dropout_dim_80": (call(FP16, (80, 80), terms=("seed",), dropout=0.1, gradients=TRAIN), (80,)),
    "dim_256": (call(BF16, (256, 256), **GEMMA, gradients=TRAIN), (90,)),
    "float32": (call(FP32, (64, 64), causal=True, gradients=TRAIN), (80,)),
    "float32_dim_128": (call(FP32, (128, 128), terms=("mask",)), (90,)),
    "ones": (ones(), (90,)),
    "decode_paged": (call(BF16, (128, 128), (1, 4096), (*PAGED, "sinks"), **GEMMA), (80, 90, 100)),
    "left_padded": (call(BF16, (128, 128), terms=("kv_lens", "kv_starts"), causal=True), (90,)),
    "decode_left_padded_in_one_split": (
        call(BF16, (128, 128), (1, 4096), (*PAGED, "kv_starts"), batch_invariant=True),
        (90,),
    ),
    "int8": (call(BF16, (128, 128), terms=SCALES, causal=True, kv_dtype=torch.int8), (80, 90, 100)),
    "decode_paged_e4m3": (
        call(FP16, (128, 128), (1, 4096), (*PAGED, *SCALES), kv_dtype=torch.float8_e4m3fn),
        (80, 90, 100),
    ),
    "decode_narrow": (call(FP32, (64, 64), (1, 4096), ("kv_lens",), kv_dtype=BF16), (80, 90)),
    "decode_576_512": (call(BF16, (576, 512), (1, 4096), batch=64), (80, 86, 100)),
}
CASES = [
    (name, arch)
    for name, (_, archs) in VARIANTS.items()
    for arch in (SHARED_MEMORY if os.environ.get("ATTNFUSE_COMPILE_ALL") else archs)
]

# Each chip's own matrix instructions, which need a tile of 64 rows. HMMA serves the rest.
WIDE_INSTRUCTIONS = {90: "HGMMA", 100: "UTCHMMA"}
MULTIPLYING = ("attend", "grad_queries", "grad_keys", "grad_term")
ALWAYS = ("causal", "everything", "decode_paged")


@pytest.mark.sweep(each=["arch"], always=lambda name, arch: arch == 90 and name in ALWAYS)
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_machine_code(name, arch):
    tensors, options = VARIANTS[name][0]
    faults = []
    for launch in launches(arch, tensors, options):
        kernel = compile_launch(launch, arch)
        code = disassemble(kernel)
        if code.stack and launch.options["maxnreg"] < MAX_REGISTERS:  # As `launch.run` would.
            unlimited = replace(launch, options=launch.options | {"maxnreg": MAX_REGISTERS})
            code = disassemble(kernel := compile_launch(unlimited, arch))
        if kernel.metadata.shared > 1024 * SHARED_MEMORY[arch]:
            faults.append(f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory")
        if (kernel.metadata.tmem_size or 0) > 512:
            faults.append(
                f"{kernel.name} needs {kernel.metadata.tmem_size} columns of tensor memory"
            )
        if code.stack and tensors.q.shape[-1] <= 128:
            faults.append(f"{kernel.name} spills {code.stack} bytes")
        if kernel.name in MULTIPLYING:
            is_wide = launch.arguments[-2] >= 64
            instruction = WIDE_INSTRUCTIONS.get(arch, "HMMA") if is_wide else "HMMA"
            if not re.search(rf"\b{instruction}\b", code.sass):
                faults.append(f"{kernel.name} has no {instruction}")
        assert "tf32" not in kernel.asm["ptx"]
        # With no atomics, backward is deterministic.
        assert "tt.atomic" not in kernel.asm["ttir"]
    assert not faults


# For an architecture and a head dim, how many programs of each of `STAGES` share a multiprocessor.
OCCUPANCY = {
    (80, 64): (2, 4, 1, 1),
    (80, 128): (1, 2, 1, 1),
    (90, 64): (2, 4, 2, 1),
    (90, 128): (1, 2, 1, 1),
    (100, 64): (1, 4, 2, 1),
    (100, 128): (1, 2, 1, 1),
}


@pytest.mark.sweep(each=[], always=lambda arch, dim, stage: (arch, dim) == (90, 64))
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("arch", "dim"), OCCUPANCY)
def test_occupancy(arch, dim, stage):
    lengths, gradients = ((1, 4096), "") if stage == "decode" else ((1024, 1024), TRAIN)
    found = launches(arch, *call(BF16, (dim, dim), lengths, causal=True, gradients=gradients))
    name = stage if stage.startswith("grad") else "attend"
    kernel = compile_launch(next(x for x in found if x.kernel.__name__ == name), arch)
    code = disassemble(kernel)
    assert not code.stack
    assert occupancy(kernel, code, arch) >= OCCUPANCY[arch, dim][STAGES.index(stage)]


def test_sm90_loads_through_descriptors():
    (launch, *_) = launches(90, *VARIANTS["causal"][0])
    assert "UTMALDG" in disassemble(compile_launch(launch, 90)).sass


@pytest.mark.parametrize(
    ("lengths", "others", "settings"),
    [
        ((1024, 1024), [(33, 1), (1001, 77), (48, 2**20)], {"causal": True, "gradients": TRAIN}),
        ((1, 4096), [(1, 257), (7, 1001), (32, 2**20)], {"terms": (*PAGED, "sinks"), **GEMMA}),
        ((1024, 1024), [(33, 1), (1001, 77)], {"terms": SPARSE, "batch": 2}),
    ],
    ids=["training", "decode", "sparse"],
)
def test_a_new_length_compiles_nothing(lengths, others, settings):
    def kernels(lengths):
        found = launches(90, *call(BF16, (128, 128), lengths, **settings))
        return [compile_launch(launch, 90).hash for launch in found]

    first = kernels(lengths)
    for other in others:
        assert kernels(other) == first
