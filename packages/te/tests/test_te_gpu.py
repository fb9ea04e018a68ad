"""`DotProductAttention` on a GPU, with each of TransformerEngine's fused backends switched off."""

import pytest
import torch

from packages.te.tests.te_cases import FORMATS_AND_MASKS, Case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("off", ["NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"])
@pytest.mark.parametrize(("qkv_format", "mask_type"), FORMATS_AND_MASKS)
def test_formats_and_mask_types(qkv_format, mask_type, off, monkeypatch):
    monkeypatch.setenv(off, "0")
    Case(qkv_format, mask_type, dtype=torch.bfloat16, device="cuda").check()


@pytest.mark.parametrize(("qkv_format", "padding"), [("sbhd", "left"), ("thd", "gaps")])
def test_compiled(qkv_format, padding):
    settings = {"softmax_type": "learnable", "dtype": torch.bfloat16, "device": "cuda"}
    Case(qkv_format, padding=padding, window=(3, 0), **settings).check("inductor")
