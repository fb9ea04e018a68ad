"""2-D neighbourhood attention: a pixel sees a square about it, which stays inside the image.

SparseMask(shape=(1, 1, 64, 64), density=14.1%)
▒▓░·▒▓░·▒▓░·····················
·░▓▒·░▓▒·░▓▒····················
▒▓░·▒▓░·▒▓░·····················
·░▓▒·░▓▒·░▓▒····················
····▒▓░·▒▓░·▒▓░·················
·····░▓▒·░▓▒·░▓▒················
········▒▓░·▒▓░·▒▓░·············
·········░▓▒·░▓▒·░▓▒············
············▒▓░·▒▓░·▒▓░·········
·············░▓▒·░▓▒·░▓▒········
················▒▓░·▒▓░·▒▓░·····
·················░▓▒·░▓▒·░▓▒····
····················▒▓░·▒▓░·▒▓░·
·····················░▓▒·░▓▒·░▓▒
····················▒▓░·▒▓░·▒▓░·
·····················░▓▒·░▓▒·░▓▒
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import attnfuse
from attnfuse import SparseMask

SIDE, REACH = 8, 1


def is_near(a: Tensor, b: Tensor) -> Tensor:
    return (a.clamp(REACH, SIDE - 1 - REACH) - b).abs() <= REACH


def neighbourhood(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return is_near(q_idx // SIDE, kv_idx // SIDE) & is_near(q_idx % SIDE, kv_idx % SIDE)


mask = SparseMask.from_function(neighbourhood, None, None, SIDE**2, SIDE**2)
print(mask)

q, k, v = torch.randn(3, 2, 4, SIDE**2, 32)
out = attnfuse.attention(q, k, v, mask=mask)

corner = [x.unflatten(2, (SIDE, SIDE))[:, :, :3, :3].flatten(2, 3) for x in (k, v)]
torch.testing.assert_close(out[:, :, :1], F.scaled_dot_product_attention(q[:, :, :1], *corner))
