"""`DotProductAttention` over several ranks gives each its share of one process's result."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from attnfuse_core import UnsupportedError
from attnfuse_te import DotProductAttention
from tests.distributed.world import group_of, world_fixture

world = world_fixture(4)

LENGTH, BATCH, HEADS, DIM = 16, 2, 6, 8
NESTED = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
ALIBI = {"core_attention_bias_type": "alibi"}


def module_of(groups=2, **settings):
    defaults = {"window_size": (6, 0), "softmax_type": "learnable", "return_max_logit": True}
    return DotProductAttention(HEADS, DIM, groups, **defaults | settings).cpu()


def run(module, tensors, offsets, compiled, **arguments):
    """The output, the max logits, and the gradients of q, k, v and the offsets."""
    *qkv, grad = (x.clone().requires_grad_() for x in tensors)
    module.load_state_dict({"softmax_offset": offsets})
    torch._dynamo.reset()
    call = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    out, largest = call(*qkv, **arguments)
    out = out.unflatten(-1, (-1, DIM))
    return out, largest, *torch.autograd.grad(out, [*qkv, module.softmax_offset], grad)


def inputs(groups=2):
    torch.manual_seed(0)
    tensors = [torch.randn(LENGTH, BATCH, n, DIM) for n in (HEADS, groups, groups, HEADS)]
    return tensors, torch.randn(HEADS)


def both_sides(offsets, suffix=""):
    return {f"cu_seqlens_{side}{suffix}": torch.tensor(offsets).int() for side in ("q", "kv")}


def summed(x, size=2):
    dist.all_reduce(x := x.clone(), group=group_of(size))
    return x


def zigzag(x, size):
    chunks, rank = x.chunk(2 * size), dist.get_rank()
    return torch.cat([chunks[rank], chunks[2 * size - 1 - rank]])


def tensor_parallel(groups, compiled):
    def own(x, dim=2):
        return x if x.shape[dim] == 1 else x.chunk(2, dim)[dist.get_rank()]

    tensors, offsets = inputs(groups)
    out, largest, dq, dk, dv, doffsets = run(module_of(groups), tensors, offsets, False, **ALIBI)
    module = module_of(groups, tp_group=group_of(2))
    got = list(run(module, map(own, tensors), own(offsets, 0), compiled, **ALIBI))
    if groups == 1:  # Both ranks hold the one KV head.
        got[3:5] = map(summed, got[3:5])
    assert_close(got, [own(out), own(largest, 0), own(dq), own(dk), own(dv), own(doffsets, 0)])


def context_parallel(comm_type, compiled, settings, arguments, rooms=None):
    """With `rooms`, tokens are packed: sequences with that much room each, and then a tail."""
    size, group = 2, group_of(2)
    if comm_type == "a2a+p2p":
        size, group = 4, [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in NESTED]

    def own(x):
        return torch.cat([zigzag(part, size) for part in x.split(rooms or LENGTH) if len(part)])

    tensors, offsets = inputs()
    tensors = [x.flatten(0, 1) for x in tensors] if rooms else tensors
    module = module_of(**settings)
    out, largest, *grads, doffsets = run(module, tensors, offsets, False, **arguments)
    module.set_context_parallel_group(group, list(range(size)), None, comm_type)
    *got, got_doffsets = run(module, map(own, tensors), offsets, compiled, **arguments)
    assert_close(got, [own(out), largest, *map(own, grads)])
    assert_close(summed(got_doffsets, size), doffsets)


def dropped(way, compiled):
    """Every rank has the same seed, inputs and weights, but for dropout."""
    settings = {"tp_group": group_of(2)} if way == "tp" else {"cp_group": group_of(2)}
    module = DotProductAttention(
        2, DIM, None, 0.5, "thd", "padding", **settings, cp_comm_type="a2a"
    )
    call = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    ranks = 1 if way == "tp" else 2  # They share the sequence, and each ends up with one head.
    x = torch.ones(LENGTH, ranks, DIM)
    torch.manual_seed(0)
    v = x.clone().requires_grad_()
    out = call(x, x, v, **both_sides([0, LENGTH * ranks]), checkpoint_core_attention=True)
    out.sum().backward()
    assert_close(summed(v.grad.sum()), summed(out.detach().sum()))  # Backward drops the same.
    return out[:, ::DIM].T.tolist()


def refusals():
    group, (q, k, v, _) = group_of(2), inputs()[0]
    with pytest.raises(ValueError, match="cp_global_ranks"):
        module_of(cp_group=group, cp_global_ranks=[0, 2])
    with pytest.raises(ValueError, match="tp_size"):
        module_of(tp_size=6, tp_group=group)
    with pytest.raises(ValueError, match="alibi_slopes"):
        module_of(tp_size=2)(q[:, :, :3], k[:, :, :1], v[:, :, :1], **ALIBI)
    with pytest.raises(TypeError, match="cp_group"):
        module_of(cp_group=group, cp_comm_type="a2a+p2p")
    with pytest.raises(ValueError, match="multiples of 4"):
        packed = module_of(qkv_format="thd", attn_mask_type="padding_causal")
        packed.set_context_parallel_group(group, cp_comm_type="a2a")
        packed(q[:, 0], k[:, 0], v[:, 0], **both_sides([0, 6, 32]))
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": q}
    hidden = {"attn_mask_type": "arbitrary", "attention_mask": q > 0}
    for name, arguments in (
        ("core_attention_bias", bias),
        ("attention_mask", hidden),
        ("attn_mask_type", {"attn_mask_type": "padding", **both_sides([0, 4, 8])}),
    ):
        with pytest.raises(UnsupportedError, match=f"cp_group .* {name}"):
            module_of(cp_group=group)(q, k, v, **arguments)


@pytest.mark.parametrize(("groups", "compiled"), [(2, False), (2, True), (1, False)])
def test_tensor_parallel(world, groups, compiled):
    world.run(tensor_parallel, groups, compiled, ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "a2a", "a2a+p2p"])
def test_context_parallel(world, comm_type, compiled):
    world.run(context_parallel, comm_type, compiled, {}, ALIBI, ranks=4 if "+" in comm_type else 2)


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_context_parallel_with_checkpointing(world, comm_type, compiled):
    settings = {"attn_mask_type": "no_mask", "window_size": None}
    arguments = {"checkpoint_core_attention": True}
    world.run(context_parallel, comm_type, compiled, settings, arguments, ranks=2)


def test_context_parallel_with_lengths(world):
    settings, lengths = {"attn_mask_type": "padding_causal"}, both_sides([0, 13, 18])
    world.run(context_parallel, "a2a", False, settings, lengths, ranks=2)


@pytest.mark.parametrize(("gaps", "compiled"), [(False, False), (True, False), (True, True)])
def test_context_parallel_splits_each_packed_sequence(world, gaps, compiled):
    settings = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    offsets = both_sides([0, 8, 8, 24, 28])
    if gaps:
        offsets = both_sides([0, 5, 5, 20, 21]) | both_sides([0, 8, 8, 24, 28], "_padded")
    rooms = [8, 0, 16, 4, 4]
    world.run(context_parallel, "a2a", compiled, settings, offsets | ALIBI, rooms, ranks=2)


@pytest.mark.parametrize("way", ["tp", "cp"])
def test_ranks_seeded_alike_drop_differently(world, way):
    eager = world.run(dropped, way, False, ranks=2)
    first, second = (heads[0] for heads in eager) if way == "tp" else eager[0]
    assert first != second
    assert world.run(dropped, way, True, ranks=2) == eager


def test_refusals(world):
    world.run(refusals, ranks=2)
