"""Offsets that a call does not read change nothing, and are warned of once."""

import pytest
import torch

from attnfuse_te import DotProductAttention, unread

pytestmark = pytest.mark.filterwarnings("error:DotProductAttention")

DOCUMENTS, ROW = torch.tensor([0, 5, 14, 24]), torch.tensor([0, 24])
BOTH = {"cu_seqlens_q": DOCUMENTS, "cu_seqlens_kv": DOCUMENTS}
LENGTHS = {"attn_mask_type": "padding", "cu_seqlens_q": ROW, "cu_seqlens_kv": ROW}
MASK = {"attention_mask": torch.zeros(1, 1, 1, 24, dtype=torch.bool)}
CASES = {
    "causal": ({}, BOTH),
    "one side": ({"attn_mask_type": "no_mask"}, {"cu_seqlens_kv": DOCUMENTS}),
    "arbitrary": ({"attn_mask_type": "arbitrary", **MASK}, BOTH),
    "beside a mask": ({"attn_mask_type": "padding", **MASK}, BOTH),
    "starts": (LENGTHS, {"cu_seqlens_q_padded": ROW}),
}


@pytest.mark.parametrize(("layout", "compiled"), [("sbhd", False), ("bshd", False), ("sbhd", True)])
@pytest.mark.parametrize("name", CASES)
def test_unread_offsets_warn_once(name, layout, compiled):
    unread.warn_once.cache_clear()
    torch.compiler.reset()
    read, ignored = CASES[name]
    qkv = torch.randn(3, *((24, 1) if layout == "sbhd" else (1, 24)), 2, 8)
    first, second = (DotProductAttention(2, 8, qkv_format=layout) for _ in range(2))
    expected = first(*qkv, **read)
    if compiled:
        first = torch.compile(first, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match=f"{', '.join(ignored)} unread.*qkv_format='thd'"):
        assert torch.equal(first(*qkv, **read, **ignored), expected)
    assert torch.equal(second(*qkv, **read, **ignored), expected)
