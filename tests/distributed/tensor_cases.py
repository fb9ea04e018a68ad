"""Calls on DTensors, and their check against one process. It runs on every rank."""

import contextlib
import math
from typing import NamedTuple

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import attnfuse_distributed
import attnfuse_ops
from tests.distributed.context_cases import (
    CAUSAL,
    EVERYTHING,
    Case,
    assert_like_one_process,
    results,
    sequence_dims,
    whole_tensors,
)
from tests.distributed.world import collectives, device, mesh_of

TERMS = EVERYTHING._replace(tensors=("sinks", "batched alibi", "bias", "mask"), heads=(12, 4))
_AXES = {"lse": "bhs", "sinks": "h", "alibi": "bh", "bias": "bhst", "mask": "bhst"}
_AXES |= {"q_lens": "b", "kv_lens": "b", "cu_seqlens_q": "", "cu_seqlens_kv": ""}


class Split(NamedTuple):
    case: Case
    mesh: tuple
    axes: str  # What each dimension of the mesh splits; "-" for nothing.
    others: str = "sharded"  # What is not q, k or v is "sharded", "replicated" or "plain".
    communicates: bool = False


def _with(case, **features):
    return case._replace(features=case.features | features)


_FROZEN_TERMS = TERMS._replace(frozen=("sinks", "alibi", "bias"))
_PACKED = Case({**CAUSAL, "layout": "thd", "return_lse": True}, ("cu_seqlens_q", "cu_seqlens_kv"))
SPLITS = {
    "heads over 2": Split(TERMS, (2,), "h"),
    "plain terms over 2": Split(_FROZEN_TERMS._replace(heads=(12, 1)), (2,), "h", "plain"),
    "heads over 4": Split(TERMS, (4,), "h"),
    "batch": Split(TERMS, (2,), "b"),
    "batch and heads": Split(TERMS, (2, 2), "bh"),
    "heads twice": Split(TERMS, (2, 2), "hh", "replicated"),
    "heads and replicas": Split(TERMS, (2, 2), "-h"),
    "replicated": Split(TERMS, (2,), "-"),
    "bshd": Split(_with(TERMS, layout="bshd"), (2, 2), "hb"),
    "sbhd": Split(_with(TERMS, layout="sbhd"), (2, 2), "bh"),
    "packed": Split(_PACKED, (2,), "h", "plain"),
    "lengths": Split(Case(CAUSAL, ("q_lens", "kv_lens")), (2, 2), "bh", "plain"),
    "replicated terms": Split(TERMS, (2, 2), "bh", "replicated"),
    "plain terms": Split(_FROZEN_TERMS, (2, 2), "bh", "plain"),
    "a bias for all heads": Split(Case({}, ("shared bias",)), (2,), "h"),
    "one kv head over 2": Split(TERMS._replace(heads=(12, 1)), (2,), "h"),
    "two kv heads over 4": Split(TERMS._replace(heads=(12, 2)), (4,), "h"),
    "three kv heads over 2": Split(TERMS._replace(heads=(12, 3)), (2, 2), "bh"),
    # A plain tensor's gradient must be whole, and the last two must move before they can attend.
    "plain terms that train": Split(TERMS, (2, 2), "bh", "plain", communicates=True),
    "sequence": Split(TERMS, (2,), "s", "replicated", communicates=True),
    "head dim": Split(Case(CAUSAL, heads=(3, 3)), (2,), "d", communicates=True),
}


def over_the_splits(names=SPLITS, ranks=None):
    names = [name for name in names if ranks in (None, math.prod(SPLITS[name].mesh))]
    return pytest.mark.parametrize("split", [SPLITS[name] for name in names], ids=names)


def distribute(name, x, mesh, axes, layout="bhsd"):
    """x split along those of the axes that it has, and that the ranks divide."""
    own = _AXES.get(name, layout)
    dims = [own.index(axis) - len(own) + x.dim() if axis in own else -1 for axis in axes]
    placements = [
        Shard(dim) if dim >= 0 and x.shape[dim] % ranks == 0 else Replicate()
        for dim, ranks in zip(dims, mesh.shape, strict=True)
    ]
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def check(split, compiler=None, dynamic=None):
    case, mesh, tensors = split.case, mesh_of(*split.mesh), whole_tensors(split.case)
    layout = case.features.get("layout", "bhsd")

    def cut(name, x):
        how = "sharded" if name in ("q", "k", "v", "out", "lse") else split.others
        axes = split.axes if how == "sharded" else "-" * mesh.ndim
        return x if how == "plain" else distribute(name, x, mesh, axes, layout)

    attend = attnfuse_ops.attention
    if compiler:
        torch._dynamo.reset()
        attend = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=dynamic)
    before = collectives(*mesh.get_all_groups())
    # A mode would keep Dynamo from compiling.
    with contextlib.nullcontext() if compiler else CommDebugMode() as mode:
        actual = results(attend, tensors, case, cut)
    assert compiler or bool(mode.get_total_counts()) == split.communicates
    assert (collectives(*mesh.get_all_groups()) > before) == split.communicates
    if not split.communicates:
        assert actual["out"].placements == cut("q", tensors["q"]).placements
    for name, x in tensors.items():
        assert name not in actual or type(actual[name]) is type(cut(name, x))
    actual = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in actual.items()}
    if mesh.get_rank() == mesh.size() - 1:
        assert_like_one_process(actual, tensors, case)


def check_with_context_parallelism(strategy, compiler=None):
    """On a 2x2 mesh: the sequence is split along its first dimension, heads along its second."""
    case = EVERYTHING
    mesh, tensors, dims = mesh_of(2, 2), whole_tensors(case), sequence_dims(case)
    tokens, heads = mesh.get_group(0), mesh.get_group(1)

    def attend(**call):
        return attnfuse_distributed.context_parallel_attention(
            **call, group=tokens, strategy=strategy
        )

    def cut(name, x):
        x = x.chunk(2, dim=1 if name in dims else 0)[heads.rank()]
        return (
            attnfuse_distributed.shard_sequence(x, tokens, strategy, dims[name])
            if name in dims
            else x
        )

    if compiler:
        torch._dynamo.reset()
        attend = torch.compile(attend, backend=compiler, fullgraph=True)
    actual = results(attend, tensors, case, cut)
    for name, x in actual.items():
        if name in dims:
            x = attnfuse_distributed.unshard_sequence(x, tokens, strategy, dims[name])
        placements = [Replicate(), Shard(1)] if name in dims else [Partial(), Shard(0)]
        actual[name] = DTensor.from_local(x, mesh, placements).full_tensor()
    if mesh.get_rank() == mesh.size() - 1:
        assert_like_one_process(actual, tensors, case)


@torch.no_grad()
def check_cached(mesh, axes, kv_heads, own_cache, page_size=None, compiler=None):
    """Decodes on a cache of this rank's (sequences, KV heads)."""
    case = Case(CAUSAL, ("sinks",), lengths=(8, 8), heads=(12, kv_heads))
    mesh, tensors = mesh_of(*mesh), whole_tensors(case)
    sequences, heads = own_cache
    settings = {"dtype": case.dtype, "device": device(), "page_size": page_size}
    cache = attnfuse_ops.KVCache(sequences, 8, heads, 16, **settings)

    def step(q, k, v):
        return attnfuse_ops.attention(q, k, v, causal=True, sinks=tensors["sinks"], cache=cache)

    if compiler:
        torch._dynamo.reset()
        step = torch.compile(step, backend=compiler, fullgraph=True)
    before = collectives(*mesh.get_all_groups())
    pieces = zip(*(tensors[name].split(2, dim=2) for name in "qkv"), strict=True)
    outs = [step(*(distribute("q", x, mesh, axes) for x in piece)) for piece in pieces]
    assert collectives(*mesh.get_all_groups()) == before
    assert cache.lengths.tolist() == [8] * sequences
    actual = torch.cat([out.full_tensor() for out in outs], dim=2)
    torch.testing.assert_close(
        actual, attnfuse_ops.attention(**tensors, **CAUSAL, backend="reference")
    )
