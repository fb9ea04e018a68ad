"""A model that holds one of FlexAttention's BlockMasks leaves without attnfuse's ops."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, noop_mask
from torch.testing import assert_close

import attnfuse_export
import attnfuse_ops
from packages.export.tests.exported import CLOSE, Exported

N = 70


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.register_buffer("documents", torch.arange(N) // 30)
        self.eval()
        if kind == "by hand":  # Its function would hide scores of the full blocks.
            ones, rows = torch.ones(1, 1, 2).int(), torch.arange(2).int().view(1, 1, 2, 1)
            self.blocks = BlockMask.from_kv_blocks(
                *(ones, rows, rows[..., 0], rows * 0),
                BLOCK_SIZE=32,
                mask_mod=lambda b, h, i, j: i % 32 >= j % 32 + h + b,
                seq_lengths=(N, N),
                compute_q_blocks=False,
            )
        else:
            mask_mod = (lambda b, h, i, j: self.sees(i, j)) if kind == "documents" else noop_mask
            self.blocks = create_block_mask(mask_mod, None, None, N, N, "cpu", BLOCK_SIZE=16)

    def sees(self, i, j):
        return (self.documents[i] == self.documents[j]) & (i >= j)

    def forward(self, x):
        return attnfuse_ops.flex_attention(x, x, x, block_mask=self.blocks)


@pytest.mark.sweep(each=[], always=lambda way, kind: (way == "onnx") == (kind == "documents"))
@pytest.mark.parametrize("kind", ["documents", "by hand", "everything"])
@pytest.mark.parametrize("way", ["onnx", "decompose"])
def test_a_block_mask_that_was_built_outside(way, kind, tmp_path):
    torch.manual_seed(0)
    model, example, x = Model(kind), (torch.randn(2, 2, N, 8),), torch.randn(3, 2, N, 8)
    shapes = {"dynamic_shapes": [{0: torch.export.Dim("batch")}]}
    if way == "onnx":
        plain = Exported(model, example, tmp_path, 23, **shapes)
    else:
        plain = attnfuse_export.decompose(torch.export.export(model, example, **shapes)).module()
    assert_close(plain(x), model(x), **CLOSE)
