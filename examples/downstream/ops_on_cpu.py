"""Softcapped attention and its gradient through the custom op, which finds the CPU kernel."""

import torch

import attnfuse_ops

q, k, v = qkv = torch.randn(3, 2, 4, 64, 32, requires_grad=True)
out, lse = torch.ops.attnfuse.attention_forward(q, k, v, [], scale=0.25, softcap=5.0)

expected = (5 * torch.tanh(0.25 * q @ k.mT / 5)).softmax(-1) @ v
torch.testing.assert_close(out, expected)
torch.testing.assert_close(*(torch.autograd.grad(x.sum(), qkv) for x in (out, expected)))
print(f"The ops agree with torch. Backends: {', '.join(attnfuse_ops.installed_backends())}")
