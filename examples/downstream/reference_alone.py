"""Causal attention from the reference, with no op and no kernel."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_reference
from attnfuse_core import Options, Problem, Tensors

q, k, v = torch.randn(3, 2, 4, 64, 32)
tensors = Tensors(q, k, v)
out, lse = attnfuse_reference.forward(Problem.of(tensors, Options(causal=True)), tensors)

torch.testing.assert_close(out, scaled_dot_product_attention(q, k, v, is_causal=True))
print(f"The reference agrees with {torch.__file__}")
