"""Rows of the table whose keys and values have fewer bits than the queries."""

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_ops import attention_forward, draw_seed
from attnfuse_ops.runtime.arguments import op_settings, pack
from tests.conformance.check import assert_accurate, plain_row, run
from tests.conformance.table import TABLE, Row, arguments

# Each storage, and the dtypes of q that it is tried under.
STORAGES = {
    "quantized_int8": (torch.int8, torch.float32),
    "quantized_int8_bfloat16": (torch.int8, torch.bfloat16),
    "quantized_fp8": (torch.float8_e4m3fn, torch.float32),
    "quantized_fp8_float16": (torch.float8_e4m3fn, torch.float16),
    "narrow_bfloat16": (torch.bfloat16, torch.float32),
    "narrow_float16": (torch.float16, torch.float32),
}
ROWS = {name: row for name, row in TABLE.items() if not row.late_bias and "score_mod" not in name}
ROWS |= {
    f"decode_{rows}_rows": Row(
        heads=(2 * rows, 2), lengths=(1, 1700), dims=(128, 64), layout="bshd"
    )
    for rows in (1, 2, 3, 8)
}


def stored(call, storage):
    """The call with k and v in that storage, and the call that this stands for, in float64."""
    low, exact, scales = dict(call), {"q": call["q"].double()}, [1.0]
    for name in "kv":
        x, scale = call[name].float(), torch.ones(())
        if storage.itemsize == 1:  # Past a length, the scale is NaN.
            scale = x.abs().amax(-1, keepdim=True) / (127 if storage == torch.int8 else 448)
            x = (x / scale).nan_to_num().round() if storage == torch.int8 else x / scale
            low["descale"] = scales = [*scales, scale]
        low[name] = torch.empty_like(call[name], dtype=storage).copy_(x)
        exact[name] = low[name].double() * scale
    return low, call | exact


def check_stored(row, storage, dtype, backend, device="cpu"):
    low, exact = stored(arguments(row, dtype, device), storage)

    def attend(**call):
        if "descale" in call or "page_table" in call:
            return attnfuse_ops.attention(**call, backend=backend)
        if isinstance(call.get("mask"), attnfuse_ops.SparseMask):
            call |= call.pop("mask")._arguments()
        if "dropout" in call:
            call["seed"] = draw_seed(call["q"].device)
        tensors, options = pack(call)
        settings = op_settings(tensors, options)
        results = attention_forward(*tensors, **settings, kv_dtype=storage, backend=backend)
        return results if call.get("return_lse") else results[0]

    try:
        actual = run(attend, low, [], dtype)
    except attnfuse_core.UnsupportedError as refusal:
        pytest.skip(str(refusal).splitlines()[-1].strip())
    rounded = exact | {name: exact[name].to(dtype) for name in "qkv"}
    expected, plain = (run(lambda **x: plain_row(row, **x), c, [], dtype) for c in (exact, rounded))
    assert actual["out"].dtype == dtype
    for name in expected:
        assert_accurate(name, actual[name], plain[name], expected[name], dtype)
