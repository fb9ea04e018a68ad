"""A SparseMask that was moved in inference mode, under a second derivative on a GPU."""

import pytest
import torch

import attnfuse_ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("heads", [1, 2])
def test_a_window_plus_the_first_keys_has_second_derivatives(heads):
    torch.manual_seed(0)
    i, j = torch.arange(700)[:, None], torch.arange(700)
    dense = (j <= i) & ((i - j < 40 + 90 * torch.arange(heads)[:, None, None]) | (j < 4))
    with torch.inference_mode():
        mask = attnfuse_ops.SparseMask.from_dense(dense).to("cuda")
    inputs = torch.randn(3, 1, 2, 700, 32)

    def second(attend, qkv):
        qkv = [x.requires_grad_() for x in qkv]
        first = torch.autograd.grad(attend(*qkv).sin().sum(), qkv, create_graph=True)
        found = torch.autograd.grad(sum(x.sin().sum() for x in first), qkv)
        return [x.float().cpu() for x in found]

    def by_hand(q, k, v):
        return (q @ k.mT / 32**0.5).where(dense, -torch.inf).softmax(-1) @ v

    ours = second(lambda *qkv: attnfuse_ops.attention(*qkv, mask=mask), inputs.to("cuda"))
    torch.testing.assert_close(ours, second(by_hand, inputs.double()), rtol=1e-3, atol=1e-3)
