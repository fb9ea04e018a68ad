"""Every strategy gives the outputs and gradients of one process."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.autograd import forward_ad

import attnfuse_distributed
import attnfuse_ops
from attnfuse_core import UnsupportedError
from attnfuse_distributed import context_parallel_attention
from tests.distributed.context_cases import EVERYTHING, STRATEGIES, check, over_the_cases, passes_if
from tests.distributed.world import RankError, World, collectives, group_of, mesh_of, world_fixture

world = world_fixture(4)
over_the_strategies = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.mark.sweep(at_least=80)
@over_the_cases()
@pytest.mark.parametrize("size", [2, 4])
def test_eager(world, size, strategy, case):
    world.run(check, size, strategy, case, ranks=size)


@over_the_cases("everything", "alibi", "three kv heads", "contiguous", "zigzag", "packed")
@pytest.mark.parametrize("size", [1, 3])
def test_other_numbers_of_ranks(world, size, strategy, case):
    world.run(check, size, strategy, case, ranks=size)


@pytest.mark.sweep
@over_the_strategies
@pytest.mark.parametrize("size", [2, 4])
def test_compiled(world, size, strategy):
    world.run(check, size, strategy, EVERYTHING, "aot_eager", ranks=size)


def _many_lengths(strategy):
    def attend(q):
        return context_parallel_attention(q, q, q, group=mesh, strategy=strategy, window=(5, 0))

    torch._dynamo.reset()
    mesh, counter = mesh_of(2), CompileCounter()
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (4, 8, 20, 12):
        q = torch.randn(1, 2, length, 16)
        assert torch.equal(compiled(q), attend(q))
    return counter.frame_count


@over_the_strategies
def test_a_second_graph_serves_every_length(world, strategy):
    assert world.run(_many_lengths, strategy, ranks=2) == [2, 2]


def _shards(strategy, order):
    how = {"group": mesh_of(3), "strategy": strategy, "dim": -1, "order": order}
    x = torch.arange(6.0).repeat(2, 1).requires_grad_()
    shard = attnfuse_distributed.shard_sequence(x, **how)
    whole = attnfuse_distributed.unshard_sequence(shard, **how)
    assert torch.equal(whole, x)
    (grad,) = torch.autograd.grad(whole.sum(), shard)
    assert grad.unique().tolist() == [3]
    return shard[0].tolist()


ZIGZAG, CONTIGUOUS = [[0, 5], [1, 4], [2, 3]], [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("strategy", "order", "held"),
    [
        ("ring", None, ZIGZAG),
        ("all_gather", None, ZIGZAG),
        ("all_to_all", None, CONTIGUOUS),
        ("all_to_all", "zigzag", ZIGZAG),
        ("ring", "contiguous", CONTIGUOUS),
    ],
)
def test_shards(world, strategy, order, held):
    assert world.run(_shards, strategy, order, ranks=3) == held


def _ring_collectives(order, window):
    q, before = torch.randn(1, 1, 16, 8), collectives(group_of(4))
    context_parallel_attention(q, q, q, group=None, strategy="ring", order=order, window=window)
    return collectives(group_of(4)) - before


@pytest.mark.parametrize(
    ("order", "window", "moves"),
    [("zigzag", None, 3), ("zigzag", (8, 0), 2), ("contiguous", (16, 0), 1), ("zigzag", (0, 0), 0)],
)
def test_keys_go_only_where_a_window_reaches(world, order, window, moves):
    assert world.run(_ring_collectives, order, window) == [2 * moves] * 4


def _dropout(strategy, in_passes):
    """With one-hot values, the output is the dropped probabilities themselves."""
    torch.manual_seed(0)
    how = {"group": group_of(2), "strategy": strategy}
    whole = [torch.randn(1, 2, 32, 8), torch.randn(1, 2, 32, 8), torch.eye(32).expand(1, 2, -1, -1)]
    upstream = torch.randn(1, 2, 32, 32)
    *shards, own_upstream = (
        attnfuse_distributed.shard_sequence(x, dim=2, **how) for x in (*whole, upstream)
    )
    shards = [x.requires_grad_() for x in shards]
    with passes_if(in_passes):
        out = context_parallel_attention(*shards, dropout=0.5, **how)
        actual = [out.detach(), *torch.autograd.grad(out, shards, own_upstream)]
    actual = [attnfuse_distributed.unshard_sequence(x, dim=2, **how) for x in actual]

    kept = actual[0] != 0
    assert 0.45 < kept.float().mean() < 0.55
    blocks = kept.view(2, 4, 8, 4, 8).transpose(2, 3).reshape(32, 64)
    assert len(blocks.unique(dim=0)) == 32, "a mask repeats"
    q, k, v = whole = [x.clone().requires_grad_() for x in whole]
    out = ((q @ k.mT * 8**-0.5).softmax(-1) * kept * 2) @ v
    torch.testing.assert_close(actual, [out, *torch.autograd.grad(out, whole, upstream)])


@over_the_strategies
@pytest.mark.parametrize("in_passes", [False, True])
def test_dropout_differs_between_ranks_and_repeats_in_backward(world, strategy, in_passes):
    world.run(_dropout, strategy, in_passes, ranks=2)


def _kept_for_backward(strategy, compiled):
    def attend(q, k, v):
        return context_parallel_attention(q, k, v, group=group, strategy=strategy, causal=True)

    group, saved = group_of(2), []
    shards = [torch.randn(1, 4, 8, 16, requires_grad=True) for _ in "qkv"]
    if compiled:
        torch._dynamo.reset()
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(*shards)
    return sum(x.numel() for x in saved) / shards[0].numel()


@pytest.mark.parametrize("compiled", [False, True])
@over_the_strategies
def test_backward_keeps_only_a_shard_of_q_k_v_out_and_lse(world, strategy, compiled):
    assert world.run(_kept_for_backward, strategy, compiled, ranks=2) == [4 + 1 / 16] * 2


def _refused(error, message, shape=(1, 4, 8, 16), dtype=torch.float32, **call):
    q, before = torch.zeros(shape, dtype=dtype), collectives(group_of(4))
    with pytest.raises(error, match=message):
        context_parallel_attention(q, q, q, **{"group": None, **call})
    assert collectives(group_of(4)) == before


ONES = torch.ones(1)
REFUSALS = [
    *(
        (UnsupportedError, f"'{strategy}' does not support {name}; 'all_to_all' does", call)
        for strategy in ("ring", "all_gather")
        for name, call in {
            "bias": {"strategy": strategy, "bias": ONES},
            "mask, kv_lens": {"strategy": strategy, "mask": ONES.bool(), "kv_lens": ONES.int()},
            "layout 'thd'": {"strategy": strategy, "layout": "thd"},
        }.items()
    ),
    *(
        (error, message, {"strategy": strategy, **call})
        for strategy in STRATEGIES
        for error, message, call in [
            (UnsupportedError, "does not support page_table$", {"page_table": ONES.int()}),
            (UnsupportedError, "sdpa refuses: .*softcap", {"backend": "sdpa", "softcap": 1.0}),
            (ValueError, r"sinks must have shape \[Hq\] = \(4,\)", {"sinks": ONES}),
            (ValueError, "q must have 4 dimensions", {"shape": (8, 16)}),
            (ValueError, "two chunks of one length", {"shape": (1, 4, 7, 16), "order": "zigzag"}),
            (TypeError, "keyword argument 'casual'", {"casual": True}),
        ]
    ),
    (ValueError, "its 4 ranks divide, got 6", {"strategy": "all_to_all", "shape": (1, 6, 8, 16)}),
    (ValueError, "strategy must be one of", {"strategy": "p2p"}),
    (ValueError, "order must be None or one of", {"strategy": "ring", "order": "striped"}),
    (TypeError, "group must be a ProcessGroup", {"strategy": "ring", "group": [0, 1]}),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_every_rank_refuses_before_communicating(world, error, message, call):
    world.run(_refused, error, message, **call)


def _other_derivatives(strategy):
    how = {"group": group_of(2), "strategy": strategy}
    x = torch.randn(1, 2, 4, 8)
    for function in (
        lambda q: context_parallel_attention(q, x, x, **how),
        lambda q: attnfuse_distributed.unshard_sequence(q, dim=2, **how),
    ):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            function(forward_ad.make_dual(x, x))

    def penalty(attend, x):
        out = attend(x.requires_grad_(), x, x)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    def in_parallel(*qkv):
        return context_parallel_attention(*qkv, **how)

    if strategy != "all_to_all":
        with pytest.raises(NotImplementedError, match="no second derivative"):
            penalty(in_parallel, x)
        return
    whole = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    actual = penalty(in_parallel, attnfuse_distributed.shard_sequence(whole, dim=2, **how).clone())
    expected = attnfuse_distributed.shard_sequence(
        penalty(attnfuse_ops.attention, whole), dim=2, **how
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@over_the_strategies
def test_other_derivatives_are_right_or_raise(world, strategy):
    world.run(_other_derivatives, strategy, ranks=2)


def _uneven():
    with pytest.raises(ValueError, match="over 4 ranks needs a length that 8 divides, got 12"):
        attnfuse_distributed.shard_sequence(torch.zeros(12), None, "ring", 0)


def test_a_length_that_does_not_divide(world):
    world.run(_uneven)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attnfuse_distributed.shard_sequence(torch.zeros(8), None, "ring", 0)


def _attend_without_the_last_rank(strategy):
    if dist.get_rank() < 2:
        q = torch.zeros(1, 3, 8, 16)
        context_parallel_attention(q, q, q, group=None, strategy=strategy)


@pytest.mark.sweep
@over_the_strategies
@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_the_others_raise_when_a_rank_is_lost(strategy, fate):
    with World(3) as ranks:
        ranks.run(_shorten_timeout)
        if fate == "dies":
            ranks.processes[2].kill()
            ranks.processes[2].join()
        ranks.submit(_attend_without_the_last_rank, strategy, ranks=2)
        for rank in range(2):
            with pytest.raises(RankError, match=r"Timed out|closed|closure|reset|Broken pipe"):
                ranks.result(rank)


def _shorten_timeout():
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
