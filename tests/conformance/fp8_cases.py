"""Rows of the table with E4M3 inputs."""

from dataclasses import replace

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from tests.conformance.cudnn_cases import ROWS as ALL_ROWS
from tests.conformance.plain import plain_attention
from tests.conformance.table import arguments

FP8 = torch.float8_e4m3fn
ROWS = {
    name: ALL_ROWS[name]
    for name in (
        *("plain", "whole_tiles", "decode", "sbhd", "grouped", "head_dim_256", "lse", "sinks"),
        *("causal", "causal_more_keys", "top_left_fewer_keys", "window_causal", "blind_rows"),
        *("lengths", "packed", "packed_with_gaps", "paged_prefill", "fused_qkv", "unaligned"),
    )
}
ROWS["paged_top_left"] = replace(ROWS["paged_prefill"], options={"align": "top_left"})


def quantized(row, device):
    """The row's arguments in FP8, and those that they stand for, in float64."""
    call = arguments(row, torch.float32, device)
    descale = (0.011, torch.tensor([0.023], device=device), torch.tensor(0.017, device=device))
    low = {name: (call[name] / scale).to(FP8) for name, scale in zip("qkv", descale, strict=True)}
    exact = {name: low[name].double() * scale for name, scale in zip("qkv", descale, strict=True)}
    return call | low | {"descale": descale}, call | exact


def check_fp8(row, backend, precision, device="cpu", attention=attnfuse_ops.attention):
    """`precision` is the narrowest dtype that the backend rounds a result to on the way."""
    call, exact = quantized(row, device)
    try:
        out, lse = attention(**call | {"return_lse": True}, backend=backend)
    except attnfuse_core.UnsupportedError as refusal:
        pytest.skip(str(refusal).splitlines()[-1].strip())
    expected, expected_lse = plain_attention(**exact)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    allowed = torch.finfo(precision).eps * expected.abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=allowed)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2**-5)
