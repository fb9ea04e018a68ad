import inspect

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

import attnfuse_core
import attnfuse_ops

pytestmark = [
    pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
DOCUMENTS = torch.arange(300) // torch.tensor([[70], [160]])
MASK_MODS = {
    "causal": lambda b, h, i, j: i >= j,
    "documents": lambda b, h, i, j: DOCUMENTS[b, i] == DOCUMENTS[b, j],
    "joined": flex.or_masks(
        flex.and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: i - j < 40 * (h + 1)),
        lambda b, h, i, j: ~(j >= 4),
    ),
    "everything": flex.noop_mask,
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def qkv(q_len=270, kv_len=300):
    shapes = (2, q_len, 4, 16), (2, kv_len, 2, 16), (2, kv_len, 2, 8)
    return [torch.randn(shape).transpose(1, 2) for shape in shapes]


def relative(table):
    return lambda score, b, h, i, j: score + table[h, i - j]


def test_it_has_torchs_signature():
    ours, theirs = (inspect.signature(x.flex_attention).parameters for x in (attnfuse_ops, flex))
    assert [(x.name, x.kind, x.default) for x in ours.values()] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


@pytest.mark.parametrize("name", MASK_MODS)
def test_it_gives_what_torch_does(name):
    blocks = create_block_mask(MASK_MODS[name], 2, 4, 270, 300, "cpu")
    call = *qkv(), relative(torch.randn(4, 300)), blocks, 0.3, True
    ours, theirs = attnfuse_ops.flex_attention(*call), flex.flex_attention(*call)
    torch.testing.assert_close(ours, theirs)
    assert ours.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["documents", "joined"])
def test_it_trains(name, compiled):
    *inputs, table = leaves = [x.requires_grad_() for x in (*qkv(), torch.randn(4, 300))]
    blocks = create_block_mask(MASK_MODS[name], 2, 4, 270, 300, "cpu")
    attend = attnfuse_ops.flex_attention
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    request = AuxRequest(lse=True)
    out, aux = attend(*inputs, relative(table), blocks, enable_gqa=True, return_aux=request)

    q, k, v = (x.repeat_interleave(4 // x.shape[1], dim=1) for x in inputs)
    scores = q @ k.mT / 4 + table[:, torch.arange(270)[:, None] - torch.arange(300)]
    scores = scores.where(flex.create_mask(MASK_MODS[name], 2, 4, 270, 300, "cpu"), -torch.inf)
    results = (out, aux.lse), (scores.softmax(-1) @ v, scores.logsumexp(-1))
    upstream = [torch.randn_like(x) for x in results[0]]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in results))


def test_it_takes_a_sparse_mask_and_shared_keys():
    (q, k, v), dense = qkv(), torch.rand(270, 300) < 0.5
    mask = attnfuse_ops.SparseMask.from_dense(dense)
    torch.testing.assert_close(
        attnfuse_ops.flex_attention(q, k[:1], v[:1], block_mask=mask, enable_gqa=True),
        attnfuse_ops.attention(q, k[[0, 0]], v[[0, 0]], mask=dense),
    )


def test_on_a_gpu_it_is_torchs():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: inputs[:1]

    with FakeTensorMode():
        x = torch.empty(2, 4, 200, 64, device="cuda")
        torch.compile(attnfuse_ops.flex_attention, fullgraph=True, backend=record)(x, x, x)
    assert "higher_order.flex_attention" in graphs[0].code


def test_bad_input_names_its_cause():
    q, k, v = qkv()
    short = create_block_mask(MASK_MODS["causal"], None, None, 200, 300, "cpu")
    wild = create_block_mask(MASK_MODS["causal"], None, None, 270, 300, "cpu")
    wild.kv_indices += 3
    for message, call in {
        "unless enable_gqa=True, got 4 and 2": {"enable_gqa": False},
        "query must have 4 dimensions": {"query": q[0]},
        "block_mask must be a BlockMask": {"block_mask": torch.ones(1)},
        "made for 200 queries and 300 keys, got 270 and 300": {"block_mask": short},
        "blocks that lie within its keys": {"block_mask": wild},
        "exclude each other": {"return_lse": True, "return_aux": AuxRequest()},
        "does not give max_scores": {"return_aux": AuxRequest(max_scores=True)},
    }.items():
        with pytest.raises((ValueError, TypeError, attnfuse_core.UnsupportedError), match=message):
            attnfuse_ops.flex_attention(
                **{"query": q, "key": k, "value": v, "enable_gqa": True} | call
            )
