import pytest
import torch

import attnfuse_ops
from tests.conformance.check import check, over_the_table

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@over_the_table
def test_sdpa(row, dtype, training):
    check(row, dtype, training, "sdpa", "cuda")


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_backward_drops_what_forward_dropped(masked):
    """With v = I the output is the dropped probabilities, and with grad_out = I so is dvᵀ."""
    torch.manual_seed(0)
    q, k = torch.randn(2, 2, 3, 64, 64, dtype=torch.float16, device="cuda")
    eye = torch.eye(64).to(q).expand_as(q)
    v = eye.clone().requires_grad_()
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda") if masked else None
    out = attnfuse_ops.attention(q, k, v, mask=mask, dropout=0.5, backend="sdpa")
    torch.rand(1, device="cuda")
    (grad_v,) = torch.autograd.grad(out, v, eye)
    assert 0.45 < (out == 0).float().mean() < 0.55
    torch.testing.assert_close(grad_v.mT, out, rtol=2e-3, atol=1e-5)
