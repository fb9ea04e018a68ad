"""Each private name of torch still does what we use it for.

test_sdpa.py calls the four GPU kernels as their schemas ask, on fake tensors.
"""

import torch

from attnfuse_sdpa import torch_private


def test_the_cpu_kernel_gives_lse_and_gradients():
    q, k, v = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in "qkv")
    scores = q @ k.mT
    expected = scores.softmax(-1) @ v
    with torch.no_grad():
        out, lse = torch_private.cpu_flash(q, k, v, scale=1.0)
        gradients = torch_private.cpu_flash_backward(out, q, k, v, out, lse, 0.0, False, scale=1.0)
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (q, k, v), out))


def test_autograd_works_inside_an_op():
    @torch.library.custom_op("attnfuse_test::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with torch_private.autograd_inside_an_op():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.square().sum(), x)[0]

    assert slope(torch.tensor(3.0)) == 6
