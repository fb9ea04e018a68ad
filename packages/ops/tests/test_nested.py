"""The drop-in on nested tensors, against torch's SDPA on each sequence by itself."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torchs

from attnfuse_ops import scaled_dot_product_attention as ours
from attnfuse_ops.runtime import tally

Q_LENGTHS, KV_LENGTHS = [3, 70, 1, 0, 9], [5, 33, 4, 2, 9]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def parts(lengths, *inner):
    return [torch.randn(n, *inner, requires_grad=True) for n in lengths]


def nest(sequences, layout=torch.jagged):
    """[B, ..., ragged, D], from sequences of [tokens, ..., D], the way that models make it."""
    x = torch.nested.as_nested_tensor(sequences, layout=layout)
    return x.transpose(1, x.dim() - 2) if x.dim() > 3 else x


def one_by_one(q, k, v, **options):
    sequences = zip(q, k, v, strict=True)
    return [torchs(*(x.transpose(0, -2) for x in each), **options) for each in sequences]


def assert_same(actual, expected, leaves):
    torch.testing.assert_close(list(actual), expected)
    upstream = [torch.randn(x.shape) for x in expected]
    gradients = (torch.autograd.grad(x, leaves, upstream) for x in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "options"),
    [
        ((4,), (4,), {}),
        ((4,), (4,), {"is_causal": True, "scale": 0.2}),
        ((4,), (2,), {"enable_gqa": True}),
        ((4,), (1,), {}),
        ((), (), {}),
        ((2, 3), (2, 3), {}),
    ],
)
def test_each_sequence_attends_to_its_own_keys(layout, heads, kv_heads, options):
    q = parts(Q_LENGTHS if layout == torch.jagged else [3, 70, 1, 2, 9], *heads, 8)
    k, v = parts(KV_LENGTHS, *kv_heads, 8), parts(KV_LENGTHS, *kv_heads, 6)
    out = ours(*(nest(x, layout) for x in (q, k, v)), **options)
    assert out.is_nested and out.layout == layout
    assert_same(out.unbind(), one_by_one(q, k, v, **options), [*q, *k, *v])


def test_the_result_is_nested_as_torchs_is():
    x = nest(parts(KV_LENGTHS, 4, 8))
    actual, expected = ours(x, x, x), torchs(x, x, x)
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    padded = (
        out.transpose(1, 2).flatten(-2).to_padded_tensor(0) for out in (actual + x, expected + x)
    )
    torch.testing.assert_close(*padded)


def test_holes_are_left_out():
    def narrowed(x):
        return torch.nested.narrow(x, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)

    starts, lengths = torch.tensor([2, 0, 5]), torch.tensor([3, 9, 1])
    q, padded = parts([4, 2, 6], 2, 8), torch.full((3, 9, 2, 8), torch.nan)
    kv = [row[n : n + m].normal_() for row, n, m in zip(padded, starts, lengths, strict=True)]
    for queries, nested in ((q, nest(q)), (kv, narrowed(padded))):
        out = ours(nested, narrowed(padded), narrowed(padded))
        torch.testing.assert_close(list(out.unbind()), one_by_one(queries, kv, kv))


def test_a_ragged_batch_is_dense_attention():
    x = torch.nested.as_nested_tensor(parts([2, 3], 4, 5, 8), layout=torch.jagged)
    actual, expected = (f(x, x, x, is_causal=True) for f in (ours, torchs))
    assert actual.shape == expected.shape
    torch.testing.assert_close(actual.values(), expected.values())


def test_nothing_is_padded():
    x, totals = nest(parts([2000, *[1] * 2000], 2, 8)), tally.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        ours(x, x, x).values().sum().backward()
    assert {(kind.step, kind.backend) for kind in tally.stop(totals)} == {
        ("forward", "cpu"),
        ("backward", "cpu"),
    }
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * x.values().nbytes


def test_autocast_and_dropout():
    x = nest(parts(KV_LENGTHS, 2, 8))
    with torch.autocast("cpu"):
        assert ours(x, x.bfloat16(), x).dtype == torch.bfloat16
    weights = ours(x, x, torch.ones_like(x), dropout_p=0.5).values()
    assert weights.std() > 0.1 and abs(weights.mean() - 1) < 0.4


@pytest.mark.sweep(each=[], always=lambda backend, knows_longest: backend == "aot_eager")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("knows_longest", [False, True])
def test_it_compiles_whole_and_once(backend, knows_longest):
    def attend(x):
        x = x.transpose(1, 2)
        return ours(x, x, x, is_causal=True).transpose(1, 2)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([3, 40, 7], [20, 6, 9, 11, 5]):
            values, offsets = *parts([sum(lengths)], 2, 8), torch.tensor([0, *lengths]).cumsum(0)
            longest = max(lengths) if knows_longest else None
            x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=longest)
            expected = one_by_one(*[values.split(lengths)] * 3, is_causal=True)
            out = compiled(x)
            assert out.shape == x.shape
            assert_same([out.values()], [torch.cat(expected, 1).transpose(0, 1)], [values])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"attn_mask": torch.ones(1, 1)}, ValueError, "attn_mask must be None"),
        (lambda x: {"key": torch.ones(2, 2, 4, 8)}, ValueError, "nested in one layout"),
        (lambda x: {"key": x.half()}, ValueError, "same dtype"),
        (lambda x: {"key": x.transpose(1, 2)}, ValueError, "ragged on the same one"),
        (lambda x: {"value": nest(parts([4, 3], 2, 8))}, RuntimeError, "the same sequences"),
        (lambda x: {"query": nest(parts([7], 2, 8))}, RuntimeError, "one batch size"),
    ],
)
def test_bad_input_raises_as_in_torch(change, error, message):
    x = nest(parts([3, 4], 2, 8))
    call = {"query": x, "key": x, "value": x} | change(x)
    with pytest.raises(error):
        torchs(**call)
    with pytest.raises(error, match=message):
        ours(**call)
