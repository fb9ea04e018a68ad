"""A layer written for TransformerEngine. Only the import changed, and now it compiles whole."""

from collections import OrderedDict

import torch
from torch import Tensor

# from transformer_engine.pytorch import DotProductAttention, InferenceParams
from attnfuse import DotProductAttention, InferenceParams

HEADS, DIM, LENGTH = 4, 16, 12
WIDTH = HEADS * DIM


class SelfAttention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.core = DotProductAttention(
            HEADS,
            DIM,
            attn_mask_type="padding_causal",
            window_size=(5, 0),
            softmax_type="learnable",
        )

    def forward(
        self, x: Tensor, mask: Tensor | None = None, inference_params: InferenceParams | None = None
    ) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(-3)
        return self.core(q, k, v, mask, inference_params=inference_params)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = SelfAttention().to(device)
layer.compile(fullgraph=True, backend="aot_eager")  # Drop `backend` to generate code too.
x = torch.randn(LENGTH, 2, WIDTH, device=device)  # [s, b, width], as in TE

# Training. True hides, and the second sequence starts with three tokens of padding.
padding = torch.zeros(2, 1, 1, LENGTH, dtype=torch.bool, device=device)
padding[1, ..., :3] = True
whole = layer(x, padding)
whole.square().sum().backward()
assert all(weight.grad is not None and weight.grad.any() for weight in layer.parameters())

# Inference on the second sequence alone: a prompt of five tokens, and then one at a time.
params = InferenceParams(1, LENGTH, num_heads_kv=HEADS, head_dim_k=DIM, dtype=x.dtype)
params.allocate_memory(layer.core.layer_number)
steps = []
with torch.no_grad():
    for tokens in x[3:, 1:].split([5, 1, 1, 1, 1]):
        params.pre_step(OrderedDict({0: len(tokens)}))
        steps.append(layer(tokens, inference_params=params))

torch.testing.assert_close(torch.cat(steps), whole[3:, 1:])
print("Decoding from the cache equals the left-padded training pass.")
