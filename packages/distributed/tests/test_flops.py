import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnfuse_distributed  # noqa: F401  (defines the ops)


def test_a_rank_counts_its_queries_against_the_keys_of_all():
    """On fake tensors, so that it needs no other ranks."""
    place = {"group": "0", "rank": 1, "size": 4, "strategy": "ring", "order": "zigzag"}
    with FakeTensorMode(), FlopCounterMode(display=False) as counter:
        x = torch.empty(2, 3, 6, 8, requires_grad=True)
        out, _ = torch.ops.attnfuse.context_parallel_forward(x, x, x, None, None, None, **place)
        out.sum().backward()
    shapes = x.shape, (2, 3, 24, 8), (2, 3, 24, 8)
    expected = sdpa_flop_count(*shapes) + sdpa_backward_flop_count(x.shape, *shapes)
    assert counter.get_total_flops() == expected
