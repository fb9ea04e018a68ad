"""Code that looks like attention and is not, or not provably. It is left alone, with the reason."""

import pytest
import torch

import attnfuse_inductor
from packages.inductor.tests.harness import noise, run_fused


def left(reason, training=True):
    def test_of(attend):
        def test():
            fused = run_fused(attend, *noise(4, 4, 4, 4, count=4), training=training)
            (site,) = fused.sites
            assert not site.fused and reason in site.reason
            assert site.source.startswith(f"{__file__}:")

        return test

    return test_of


@left("does not run over the keys")
def test_softmax_over_queries(q, k, v, m):
    return (q @ k.mT).softmax(-2) @ v


@left("does not run over the keys")
def test_softmax_over_heads(q, k, v, m):
    return (q @ k.mT).softmax(1).transpose(1, 3) @ v


@left("changed in place", training=False)
def test_q_changes_between_the_products(q, k, v, m):
    scores = q @ k.mT
    q.mul_(2)
    return scores.softmax(-1) @ v


@left("changed in place", training=False)
def test_the_bias_changes_through_a_view(q, k, v, m):
    m = m * 1
    scores = q @ k.mT + m
    torch.nn.functional.relu(m[0], True)
    return scores.softmax(-1) @ v


@left("also used by")
def test_scores_change_through_a_view(q, k, v, m):
    scores = q @ k.mT
    scores[..., 0].zero_()
    return scores.softmax(-1) @ v


@left("also returned")
def test_probabilities_are_returned(q, k, v, m):
    p = (q @ k.mT).softmax(-1)
    return p @ v, p


@left("also used by")
def test_probabilities_meet_two_values(q, k, v, m):
    p = (q @ k.mT).softmax(-1)
    return p @ v + p @ m


@left("used twice")
def test_scores_are_added_to_themselves(q, k, v, m):
    scores = q @ k.mT
    return (scores + scores).softmax(-1) @ v


@left("cap comes after a mask")
def test_cap_after_the_mask(q, k, v, m):
    return (2 * torch.tanh((q @ k.mT).masked_fill(m > 0, -torch.inf))).softmax(-1) @ v


@left("clamped to at most 2")
def test_clipped_scores(q, k, v, m):
    return (q @ k.mT).clamp(-2, 2).softmax(-1) @ v


@left("key by key")
def test_a_weight_for_each_key(q, k, v, m):
    return (q @ k.mT * m).softmax(-1) @ v


@left("pass through relu")
def test_an_unknown_step(q, k, v, m):
    return (q @ k.mT).relu().softmax(-1) @ v


@left("pass through detach")
def test_detached_probabilities(q, k, v, m):
    return (q @ k.mT).softmax(-1).detach() @ v


@left("gradients are switched")
def test_scores_without_gradients(q, k, v, m):
    with torch.no_grad():
        scores = q @ k.mT
    return scores.softmax(-1) @ v


@left("only part of the probabilities")
def test_the_wrong_column_is_dropped(q, k, v, m):
    return torch.cat([q @ k.mT, m[:1, :, :1, :1].expand(4, 4, 4, 1)], -1).softmax(-1)[..., 1:] @ v


@left("sinks vary")
def test_a_sink_for_each_query(q, k, v, m):
    return torch.cat([q @ k.mT, m[..., :1]], -1).softmax(-1)[..., :-1] @ v


@left("finite fill comes after the maximum")
def test_a_fill_relative_to_the_maximum(q, k, v, m):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True)).masked_fill(m > 0, -1.0).softmax(-1) @ v


def shifted(q, k, m):
    """Some rows are all finfo.min, until their maximum is subtracted."""
    scores = q @ k.mT + (m[..., :1] > 0) * torch.finfo(m.dtype).min
    return scores - scores.amax(-1, keepdim=True)


@left("scores grow after")
def test_a_low_temperature_after_the_maximum(q, k, v, m):
    return (shifted(q, k, m) / 0.5).softmax(-1) @ v


@left("only known at run time")
def test_an_unknown_temperature_after_the_maximum(q, k, v, m):
    return (shifted(q, k, m) / m.sigmoid().mean()).softmax(-1) @ v


@left("zeroed after a division", training=False)
def test_rows_that_were_divided_by_zero_are_zeroed(q, k, v, m):
    count = m[..., :1].relu()
    return ((q @ k.mT).softmax(-1) / count).masked_fill(count == 0, 0) @ v


def test_a_router_is_not_a_site():
    def route(x, weights, experts):
        return torch.nn.functional.linear(x, weights).softmax(-1) @ experts

    assert attnfuse_inductor.report(route, *noise(4, 4, count=3)).sites == ()


def test_a_graph_without_shapes_is_an_error():
    with pytest.raises(ValueError, match="no traced shapes"):
        attnfuse_inductor.fuse_attention(torch.fx.symbolic_trace(lambda q: (q @ q).softmax(-1) @ q))
