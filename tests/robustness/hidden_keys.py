"""Calls in which some keys are hidden from every query."""

import torch

KEYS = 203
PADDING = torch.arange(KEYS) % 7 != 3
POSITIONS = torch.arange(KEYS)


def ways_to_hide(queries):
    """Each gives the arguments, and the keys that some query sees."""
    late = torch.arange(queries)[:, None] + KEYS - queries < POSITIONS
    return {
        "mask": ({"mask": PADDING}, PADDING),
        "square_mask": ({"mask": PADDING & (torch.rand(2, 1, queries, KEYS) > 0.3)}, PADDING),
        "bias": ({"bias": torch.randn(queries, KEYS).where(PADDING, -torch.inf)}, PADDING),
        "window": ({"window": (5, None)}, KEYS - queries - 5 <= POSITIONS),
        "top_left": ({"causal": True, "align": "top_left"}, queries > POSITIONS),
        "mask_and_causal": ({"mask": PADDING | late, "causal": True}, PADDING),
        "softcap_dropout": ({"mask": PADDING, "softcap": 2.0, "dropout": 0.2}, PADDING),
    }
