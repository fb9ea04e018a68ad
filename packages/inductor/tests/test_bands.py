"""A mask that the graph proves causal or a window becomes that argument. Any other stays data."""

import pytest
import torch

from packages.inductor.tests.harness import noise, run_fused

INF, MIN = torch.inf, torch.finfo(torch.float32).min
CAUSAL, TOP_LEFT = {"causal": True}, {"causal": True, "align": "top_left"}


def ones(s):
    return torch.ones(s.shape[-2:], dtype=torch.bool)


def distance(s):
    """j - i, with the diagonal at the bottom right."""
    q_len, kv_len = s.shape[-2:]
    return torch.arange(kv_len) - torch.arange(kv_len - q_len, kv_len)[:, None]


def filled_in_place(s):
    mask = torch.zeros(s.shape[-2:])
    mask.masked_fill_(ones(s).tril().logical_not(), -INF)
    return s + mask[None, None]


def edited(s):
    mask = ones(s).tril()
    mask[0, 2] = True
    return s.masked_fill(~mask, -INF)


MASKS = {
    "tril": (lambda s: s.masked_fill(~ones(s).tril(), -INF), TOP_LEFT),
    "tril_is_zero": (lambda s: s.masked_fill(ones(s).float().tril() == 0, -INF), TOP_LEFT),
    "triu_of_inf": (lambda s: s + torch.full(s.shape[-2:], -INF).triu(1), TOP_LEFT),
    "shifted": (lambda s: s.where(ones(s).tril(s.size(-1) - s.size(-2)), -INF), CAUSAL),
    "in_place": (filled_in_place, TOP_LEFT),
    "arange": (lambda s: s.masked_fill(distance(s) > 0, -INF), CAUSAL),
    "window": (
        lambda s: s.where((distance(s) <= 0) & (distance(s) > -3), -INF),
        {**CAUSAL, "window_left": 2},
    ),
    "either_side": (
        lambda s: s.masked_fill((distance(s) > 1) | (-distance(s) >= 3), -INF),
        {"window_left": 2, "window_right": 1},
    ),
    "abs": (lambda s: s.where(distance(s).abs() < 3, -INF), {"window_left": 2, "window_right": 2}),
    "two_steps": (
        lambda s: s.masked_fill(distance(s) > 0, -INF).masked_fill(distance(s) < -1, -INF),
        {**CAUSAL, "window_left": 1},
    ),
    "all_zero": (lambda s: s + torch.zeros_like(s), {}),
    "edited": (edited, None),
    "finite": (lambda s: s.masked_fill(distance(s) > 0, -4.0), None),
    "outside_of_window": (lambda s: s.masked_fill(distance(s).abs() < 1, -INF), None),
    "strided": (lambda s: s.masked_fill(distance(s) * 2 > 1, -INF), None),
    "unhidden": (lambda s: s.where(distance(s) <= 0, -INF).where(distance(s) < 2, 0.0), None),
    "three_valued": (lambda s: s + ones(s).tril().float() + ones(s).tril(1), None),
}


def fuse(hide, q_len=5, kv_len=7, dynamic=False):
    def attend(q, k, v):
        return hide(q @ k.mT).softmax(-1) @ v

    op = run_fused(
        attend, noise(2, 3, q_len, 8), *noise(2, 3, kv_len, 8, count=2), dynamic=dynamic
    ).op
    is_data = op.args[3] or "mask" in op.kwargs
    return None if is_data else {name: x for name, x in op.kwargs.items() if name != "scale"}


@pytest.mark.parametrize(("hide", "expected"), MASKS.values(), ids=MASKS)
def test_masks(hide, expected):
    assert fuse(hide) == expected


@pytest.mark.parametrize("name", ["tril", "shifted", "window", "abs", "unhidden"])
def test_masks_of_symbolic_sizes(name):
    hide, expected = MASKS[name]
    assert fuse(hide, dynamic=True) == expected


def test_finfo_min_hides_only_if_every_query_sees_a_key():
    def hide(s):
        return s + (1 - (distance(s) <= 0).float()) * MIN

    assert fuse(hide, 5, 7) == CAUSAL
    assert fuse(hide, 7, 5) is None


def test_a_transposed_triangle_is_the_other_one():
    window = fuse(lambda s: s.where(ones(s).tril().mT, -INF), 6, 6)
    assert window == {"window_left": 0}
