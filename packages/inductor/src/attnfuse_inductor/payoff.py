"""Whether fusing a site could make it faster.

Fusing saves the scores' trips to memory. It pays for that by packing q, k and v into tiles, and by
computing the scores again in backward, and both of those grow with the head dim.
"""

from attnfuse_inductor.attention import Attention
from attnfuse_inductor.calls import traced_size
from attnfuse_inductor.sites import Refusal

# Heads up to this wide lose too little on a few keys to matter, and are what kernels are built for.
_USUAL_HEAD_DIM = 128
# From here on, a row of scores is too small beside a row of q or of the output to be worth saving.
_DIMS_FOR_A_KEY = 4


def check_payoff(site: Attention) -> None:
    _, (*_, keys, head_dim), (*_, v_head_dim) = site.shapes()
    count = traced_size(keys)
    for width in (head_dim, v_head_dim):
        dims = traced_size(width)
        if count is None or dims is None or dims <= max(_USUAL_HEAD_DIM, _DIMS_FOR_A_KEY * count):
            continue
        # With symbolic sizes this adds a guard, so a call with more keys is compiled anew.
        if width > _DIMS_FOR_A_KEY * keys:
            raise Refusal(
                f"its head dim of {dims} is over {_DIMS_FOR_A_KEY} times its {count} keys, so the "
                "scores are small and fusing would be slower"
            )
