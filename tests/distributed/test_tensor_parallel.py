"""DTensors that are split by batch or by head pass through the ops."""

import math
import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import DTensor, Replicate, Shard

import attnfuse_ops
from tests.distributed.context_cases import STRATEGIES
from tests.distributed.tensor_cases import (
    check,
    check_cached,
    check_with_context_parallelism,
    distribute,
    over_the_splits,
)
from tests.distributed.world import mesh_of, world_fixture

world = world_fixture(4)


@over_the_splits()
def test_eager(world, split):
    world.run(check, split, ranks=math.prod(split.mesh))


@over_the_splits(["heads over 2", "plain terms over 2"])
def test_compiled(world, split):
    world.run(check, split, "aot_eager", ranks=math.prod(split.mesh))


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_with_context_parallelism(world, strategy, compiler):
    world.run(check_with_context_parallelism, strategy, compiler)


@pytest.mark.parametrize(
    ("mesh", "axes", "kv_heads", "own_cache", "page_size", "compiler"),
    [
        ((2,), "h", 4, (2, 2), None, None),
        ((2, 2), "bh", 4, (1, 2), 4, None),
        ((4,), "h", 2, (2, 1), None, None),
        ((2,), "h", 4, (2, 2), 4, "aot_eager"),
    ],
)
def test_cached_decoding(world, mesh, axes, kv_heads, own_cache, page_size, compiler):
    arguments = (mesh, axes, kv_heads, own_cache, page_size, compiler)
    world.run(check_cached, *arguments, ranks=math.prod(mesh))


def _higher_derivatives(kv_heads):
    torch.manual_seed(0)
    tensors = {"q": torch.randn(2, 4, 8, 16), "sinks": torch.randn(4)}
    tensors |= dict(zip("kv", torch.randn(2, 2, kv_heads, 8, 16), strict=True))

    def penalty(tensors):
        leaves = [x.requires_grad_() for x in tensors.values()]
        out = attnfuse_ops.attention(**tensors, causal=True)
        gradients = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(gradients, leaves, leaves)

    sharded = {name: distribute(name, x, mesh_of(2), "h") for name, x in tensors.items()}
    actual = [x.full_tensor() for x in penalty(sharded)]
    torch.testing.assert_close(actual, penalty(tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_second_derivatives(world, kv_heads):
    world.run(_higher_derivatives, kv_heads, ranks=2)


def _for_inference(kind):
    torch.manual_seed(0)
    tensors, rest = dict(zip("qkv", torch.randn(3, 2, 4, 8, 16), strict=True)), {}
    if kind == "fp8":
        tensors = {name: x.to(torch.float8_e4m3fn) for name, x in tensors.items()}
        rest = {"descale": (0.5, 2.0, 3.0)}
    else:
        rest = {"page_table": torch.tensor([[1], [0]]), "kv_lens": torch.tensor([8, 5])}
    axes = {"q": "bh", "k": "-h", "v": "-h"}
    sharded = {name: distribute(name, x, mesh_of(2, 2), axes[name]) for name, x in tensors.items()}
    actual = attnfuse_ops.attention(**sharded, **rest).full_tensor()
    torch.testing.assert_close(actual, attnfuse_ops.attention(**tensors, **rest))


@pytest.mark.parametrize("kind", ["fp8", "pages"])
def test_calls_for_inference(world, kind):
    world.run(_for_inference, kind)


def _compiled_code():
    codes = []

    def record(graph_module, example_inputs):
        codes.append(graph_module.code)
        return graph_module

    q, k = (distribute("q", torch.zeros(1, n, 8, 16), mesh_of(2), "h") for n in (4, 1))
    torch._dynamo.reset()
    attend = torch.compile(attnfuse_ops.attention, backend=aot_autograd(fw_compiler=record))
    attend(q, k, k, sinks=torch.zeros(4), dropout=0.5)
    return codes


def test_ranks_compile_the_same_code(world):
    """Their cache keys are equal, so one rank may well be handed what another compiled."""
    first, second = world.run(_compiled_code, ranks=2)
    assert len(first) == 1 and first == second


def _dropout(axes):
    """With one-hot values, the output is the dropped probabilities themselves."""
    torch.manual_seed(0)
    q, v = (
        distribute("q", x.expand(2, 2, 16, 16), mesh_of(2, 2), axes)
        for x in (torch.zeros(()), torch.eye(16))
    )
    out = attnfuse_ops.attention(q, q, v.requires_grad_(), dropout=0.5)
    (grad,) = torch.autograd.grad(out, v, v.detach())
    torch.testing.assert_close(grad.to_local(), out.to_local().mT)
    return str(out.to_local().tolist())


@pytest.mark.parametrize(("axes", "masks"), [("bh", 4), ("-h", 2), ("--", 1)])
def test_shards_draw_their_own_dropout_and_replicas_the_same(world, axes, masks):
    assert len(set(world.run(_dropout, axes))) == masks


def _refused(message, heads=4, other_mesh=False, **call):
    x = torch.zeros(1, heads, 8, 16)
    q = distribute("q", x, mesh_of(4), "-").redistribute(placements=[Shard(1)])
    k = DTensor.from_local(x, mesh_of(2, 2), [Replicate()] * 2) if other_mesh else q
    with pytest.raises(ValueError, match=message):
        attnfuse_ops.attention(q, k, k, **call)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("4 ranks can't share 6 query heads evenly", {"heads": 6}),
        ("sinks must have size 4 .* the whole of a plain tensor", {"sinks": torch.zeros(1)}),
        ("on one mesh", {"other_mesh": True}),
        ("must fit layout 'thd'", {"layout": "thd"}),
    ],
)
def test_bad_input(world, message, call):
    world.run(_refused, message, **call)


def test_dtensor_gets_its_rules_when_it_is_imported_and_no_sooner():
    script = """
import sys, attnfuse_ops
assert "torch.distributed.tensor" not in sys.modules and "torch._dynamo" not in sys.modules
import torch.distributed.tensor
assert "attnfuse_ops.library.dtensor" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
