"""Assignments to the scores in Dynamo's graphs, and what `report` says of graph breaks."""

import pytest
import torch

import attnfuse_inductor
from packages.inductor.tests.harness import noise, run_fused

B, H, L, D = 2, 3, 13, 8


def whole(scores, bias):
    rows = scores[:, :, 0:, 0:].view(B, H, L, 1, L) + bias[:, :, :1, None]
    scores[:, :, 0:, 0:] = (rows + bias[:, :, None]).view(B, -1, L, L)


def all_but_the_class_token(scores, bias):
    grid = scores[:, :, 1:, 1:].view(B, H, 12, 3, 4) + bias[:, 1:, :3, None]
    scores[:, :, 1:, 1:] = (grid + bias[:, 1:, None, :4]).view(B, H, 12, 12)


def augmented(scores, bias):
    scores[..., :5] += bias[..., :5]


def hidden_column(scores, bias):
    scores[..., 0] = -torch.inf


def finite_fill(scores, bias):
    scores[:, 1, 2:] = -3.0


def scaled_part(scores, bias):
    scores[..., :5] = scores[..., :5] * 2


def moved_part(scores, bias):
    scores[..., :5] = scores[..., 5:10] + bias[..., :5]


def read_before_the_edit(scores, bias):
    before = scores.mean()
    scores[..., :5] += bias[..., :5] * before


def bias_changes(scores, bias):
    part = scores[..., :5] + bias[..., :5]
    bias.mul_(2)
    scores[..., :5] = part


EDITS = dict.fromkeys([whole, all_but_the_class_token, augmented, hidden_column, finite_fill], True)
EDITS |= dict.fromkeys([scaled_part, moved_part, read_before_the_edit, bias_changes], False)


@pytest.mark.parametrize("edit", EDITS)
def test_assignments(edit):
    def attend(q, k, v, bias):
        scores = q @ k.mT
        edit(scores, bias)
        return scores.softmax(-1) @ v

    (site,) = run_fused(attend, *noise(B, H, L, D, count=3), noise(H, L, L)).sites
    assert site.fused == EDITS[edit], site


def attend_and_keep(q):
    scores = q @ q.mT
    return scores.softmax(-1) @ q, scores.clone()


def caller_breaks(q):
    for _ in range(1):  # Dynamo can't resume inside a loop, so it compiles each callee alone.
        torch._dynamo.graph_break()
        q, _ = attend_and_keep(q)
    return q


def breaks_before_softmax(q):
    scores = q @ q.mT
    torch._dynamo.graph_break()
    return scores.softmax(-1) @ q


def breaks_after_softmax(q):
    weights = (q @ q.mT).softmax(-1)
    torch._dynamo.graph_break()
    return weights @ q


def holds_scores_over_a_break(q):
    out, scores = attend_and_keep(q)
    torch._dynamo.graph_break()
    return out if scores is not None else q


@pytest.mark.parametrize(
    "function",
    [caller_breaks, breaks_before_softmax, breaks_after_softmax, holds_scores_over_a_break],
)
def test_report_names_the_graph_break(function):
    torch._dynamo.reset()
    for _ in range(2):
        (site,) = attnfuse_inductor.report(function, noise(B, H, L, D)).sites
        assert f"graph break at {__file__}:{function.__code__.co_firstlineno + 2} " in site.reason


def test_no_break_is_blamed_where_there_is_none():
    (site,) = attnfuse_inductor.report(attend_and_keep, noise(B, H, L, D)).sites
    assert "also returned" in site.reason and "graph break" not in site.reason
