"""Whether fusing a site could make it faster.

Fusing saves the scores' trips to memory. It pays for that by packing q, k and v into tiles, and by
computing the scores again in backward, and both of those grow with the head dim.
"""

from attnfuse_inductor.attention import Match
from attnfuse_inductor.calls import traced_size
from attnfuse_inductor.sites import Refusal

# Head dims up to this are always fused: kernels are tuned for them, and lose little on few keys.
_USUAL_HEAD_DIM = 128
# With more head dims than this per key, the scores are too small beside q to be worth fusing.
_DIMS_PER_KEY = 4


def check_payoff(site: Match) -> None:
    _, (*_, keys, head_dim), (*_, v_head_dim) = site.shapes()
    count = traced_size(keys)
    for width in (head_dim, v_head_dim):
        dims = traced_size(width)
        if count is None or dims is None or dims <= max(_USUAL_HEAD_DIM, _DIMS_PER_KEY * count):
            continue
        # With symbolic sizes this adds a guard, so a call with more keys is compiled anew.
        if width > _DIMS_PER_KEY * keys:
            raise Refusal(
                f"its head dim of {dims} is over {_DIMS_PER_KEY} times its {count} keys, so the "
                "scores are small and fusing would be slower"
            )
