import copy
import io
import pickle
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuse_core
import attnfuse_ops
from attnfuse_cli.benchmark.timing import peak_bytes
from attnfuse_core.sparse import BLOCK, FULL, PARTIAL
from attnfuse_ops import SparseMask, attention_forward
from attnfuse_ops.masks.sparse import intervals
from attnfuse_ops.runtime import plans


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def band(length, width):
    ends = torch.arange(length) + 1
    return SparseMask.from_ranges((ends - width).clamp(min=0), ends, length)


def random_mask(rng, shape):
    """A mask, made in any way and broadcast over any axes, and the booleans that it stands for."""
    shape = [n if rng.random() < 0.8 else 1 for n in shape]
    way = rng.choice(["ranges", "noise", "blocks"])
    if way == "ranges":
        starts, ends = torch.randint(shape[3] + 1, (2, *shape[:3], 1)).sort(dim=0).values
        j = torch.arange(shape[3])
        sparse = SparseMask.from_ranges(starts[..., 0], ends[..., 0], shape[3])
        return sparse, (starts <= j) & (j < ends)
    dense = torch.rand(shape) < rng.choice([0, 0.02, 0.5, 1])
    if way == "blocks":
        i, j = (torch.arange(n) // rng.choice([50, 128, 256]) for n in shape[2:])
        dense = (torch.rand(*shape[:2], 9, 9) < 0.6)[:, :, i[:, None], j]
    return SparseMask.from_dense(dense), dense


def blocks_in(mask, lists, other_len):
    """What the lists of blocks say: 0, PARTIAL or FULL for each pair of tokens."""
    kinds = torch.zeros(*lists.shape[:3], other_len, dtype=torch.int32)
    for first, end in lists.flatten(0, 2).unique(dim=0).tolist():
        row = torch.zeros(other_len, dtype=torch.int32)
        for _, begin, stop, kind in mask._runs[first:end].tolist():
            row[begin:stop] = kind
        kinds[(lists[..., 0] == first) & (lists[..., 1] == end)] = row
    return kinds


@pytest.mark.parametrize("seed", range(120))
def test_masks_and_their_combinations_stand_for_the_right_booleans(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [rng.choice([0, 1, 31, 32, 33, 128, 129, 256, rng.randint(2, 400)]) for _ in "qk"]
    shape = [rng.choice([0, 1, 2, 2, 2]), rng.choice([1, 3]), *lengths]
    (a, dense_a), (b, dense_b) = random_mask(rng, shape), random_mask(rng, shape)
    for mask, dense in ((a, dense_a), (a & b, dense_a & dense_b), (a | b, dense_a | dense_b)):
        assert mask.shape == dense.shape
        assert torch.equal(mask.to_dense(), dense)
        assert mask.density == pytest.approx(dense.sum().item() / max(dense.numel(), 1))
        assert str(mask).startswith("SparseMask(")
        if dense.numel():
            pool = torch.nn.MaxPool2d(BLOCK, ceil_mode=True)
            some, every = pool(dense.float()) > 0, pool((~dense).float()) == 0
            i, j = (torch.arange(n) // BLOCK for n in dense.shape[2:])
            kinds = torch.where(every, FULL, some * PARTIAL)[:, :, i[:, None], j].int()
            assert torch.equal(blocks_in(mask, mask._queries[..., 3:], dense.shape[3]), kinds)
            assert torch.equal(blocks_in(mask, mask._keys.mT, dense.shape[2]).mT, kinds)


@pytest.mark.parametrize(("batch", "heads"), [(2, 3), (None, 3), (2, None), (None, None)])
def test_a_function_means_what_it_does_to_flex_attention(batch, heads, monkeypatch):
    monkeypatch.setattr(intervals, "_CHUNK", 10_000)
    documents = torch.randint(3, (2, 150)).sort().values

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i - j < 20 * (h + 1))

    mask = SparseMask.from_function(mask_mod, batch, heads, 131, 150)
    assert torch.equal(mask.to_dense(), create_mask(mask_mod, batch, heads, 131, 150, "cpu"))


def peak_of(build):
    with torch.profiler.profile(profile_memory=True) as profile:
        build()
    return peak_bytes(profile, torch.device("cpu"))


def test_ranges_take_linear_memory_however_they_lie():
    def build(n):
        starts, ends = torch.randint(n, (2, n)).sort(dim=0).values
        return lambda: SparseMask.from_ranges(starts, ends, n) | band(n, n)

    assert peak_of(build(50_000)) < 15 * peak_of(build(5_000))


def test_a_function_is_asked_in_bounded_memory():
    def build(n):
        return lambda: SparseMask.from_function(lambda b, h, i, j: i >= j, None, None, n, n)

    assert peak_of(build(8192)) < 1.5 * peak_of(build(2048)) < 8192**2


def test_it_prints_its_density_and_draws_itself():
    assert str(band(4, 2)).splitlines() == [
        "SparseMask(shape=(1, 1, 4, 4), density=43.8%)",
        "██······",
        "████····",
        "··████··",
        "····████",
    ]
    assert str(band(100_000, 10)).splitlines()[1] == "░░" + "·" * 30


def test_it_can_be_pickled_and_moved():
    mask = band(70, 9)
    assert torch.equal(pickle.loads(pickle.dumps(mask)).to("cpu").to_dense(), mask.to_dense())
    assert mask.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    "build",
    [
        lambda old: band(70, 9),
        lambda old: old & SparseMask.from_function(lambda b, h, i, j: i >= j, 1, 1, 70, 70),
        lambda old: torch.compile(band, fullgraph=True, backend="aot_eager")(70, 9),
        lambda old: SparseMask(*(x.clone() for x in old._tensors())),
        lambda old: pickle.loads(pickle.dumps(old)),
        copy.deepcopy,
    ],
    ids=["built", "combined", "compiled", "moved", "loaded", "copied"],
)
def test_one_from_inference_mode_can_train(build):
    old, x = band(70, 9), torch.randn(1, 2, 70, 8, requires_grad=True)
    with torch.inference_mode():
        mask = build(old)
    outs = attnfuse_ops.attention(x, x, x, mask=mask), sdpa(x, x, x, old.to_dense())
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


def test_new_masks_make_no_new_graph_and_no_new_plan():
    counter, (q, k, v) = CompileCounter(), torch.randn(3, 1, 2, 200, 8)
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend=counter)
    plans.forget()
    for mask in (band(200, 0), band(200, 7), band(200, 200), band(200, 90) | band(200, 3)):
        expected = sdpa(q, k, v, mask.to_dense()).nan_to_num()
        torch.testing.assert_close(compiled(q, k, v, mask=mask), expected)
    assert (counter.frame_count, len(plans.MEMO)) == (1, 3)  # its checks, backend and kernel


@pytest.mark.sweep(each=[], always=lambda compiler: compiler != "inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_can_be_built_in_compiled_code(compiler):
    def attend(x, ends, keep):
        n = x.shape[2]
        near = SparseMask.from_function(lambda b, h, i, j: (i - j).abs() < 5, None, None, n, n)
        mask = SparseMask.from_ranges(ends // 2, ends, n) | near & SparseMask.from_dense(keep)
        return attnfuse_ops.attention(x, x, x, mask=mask)

    x = torch.randn(2, 2, 50, 8, requires_grad=True)
    inputs = x, torch.randint(51, (50,)), torch.rand(2, 1, 1, 50) < 0.8
    outs = torch.compile(attend, fullgraph=True, backend=compiler)(*inputs), attend(*inputs)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


def test_compiled_ranges_reach_a_last_group_that_is_not_full():
    def attend(x, ends):
        return attnfuse_ops.attention(
            x, x, x, mask=SparseMask.from_ranges(ends // 2, ends, x.shape[2])
        )

    inputs = torch.randn(1, 2, 50, 8), torch.randint(51, (50,))
    torch.testing.assert_close(torch.compile(attend, fullgraph=True)(*inputs), attend(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_takes_a_mask_from_outside_and_refuses_to_fix_the_sizes_of_one_inside():
    mask, (x, y) = band(40, 5), torch.randn(2, 1, 2, 40, 8)
    traced = torch.jit.trace(lambda x: attnfuse_ops.flex_attention(x, x, x, block_mask=mask), x)
    torch.testing.assert_close(traced(y), sdpa(y, y, y, mask.to_dense()))
    for build in (
        lambda x: band(40, 5),
        lambda x: SparseMask.from_dense(x > 0),
        lambda x: SparseMask.from_function(lambda b, h, i, j: i >= b, x.shape[0], 1, 40, 40),
    ):
        with pytest.raises(attnfuse_core.UnsupportedError, match="would keep the example's sizes"):
            torch.jit.trace(build, x)


def test_an_exported_program_takes_another_mask():
    class Attend(torch.nn.Module):
        def forward(self, x, mask):
            return attnfuse_ops.attention(x, x, x, mask=mask)

    x, file = torch.randn(1, 2, 90, 8), io.BytesIO()
    shapes = None, [None, None, {0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(Attend(), (x, band(90, 4)), dynamic_shapes=shapes), file)
    other = band(90, 60)
    torch.testing.assert_close(torch.export.load(file).module()(x, other), Attend()(x, other))


@pytest.mark.parametrize("page_size", [None, 16])
def test_with_a_cache_it_spans_the_cached_keys(page_size):
    q, k, v = torch.randn(3, 2, 2, 120, 8)
    dense = band(120, 30).to_dense() | (torch.arange(120) < 4)
    cache = attnfuse_ops.KVCache(2, 128, 2, 8, dtype=q.dtype, page_size=page_size)
    outs = []
    for rows in (slice(0, 100), slice(100, 119), slice(119, 120)):
        mask = SparseMask.from_dense(dense[:, :, rows])
        new = (x[:, :, rows] for x in (q, k, v))
        outs.append(attnfuse_ops.attention(*new, mask=mask, cache=cache))
    torch.testing.assert_close(torch.cat(outs, dim=2), sdpa(q, k, v, dense))


def test_it_is_explained_and_mapped():
    x, mask = torch.randn(3, 1, 2, 40, 8), band(40, 5)
    explanation = attnfuse_ops.explain(*x, mask=mask)
    assert explanation.backend == "cpu"
    assert explanation.refused["sdpa"] == ["does not support a sparse mask"]
    mapped = torch.vmap(lambda x: attnfuse_ops.attention(x, x, x, mask=mask))(x)
    torch.testing.assert_close(mapped, sdpa(x, x, x, mask.to_dense()))


ints, x = torch.arange(4), torch.zeros(2, 2, 4, 8)
BAD = {
    "ends - starts must be at least 0, got .3, 1, -1, -3.": lambda: SparseMask.from_ranges(
        ints, ints.flip(0), 4
    ),
    "starts must be at least 0": lambda: SparseMask.from_ranges(ints - 1, ints, 4),
    "ends must be at most kv_len": lambda: SparseMask.from_ranges(ints, ints + 2, 4),
    "ends must have dtype": lambda: SparseMask.from_ranges(ints, ints.float(), 4),
    "starts must be a tensor, got list": lambda: SparseMask.from_ranges([0], ints, 4),
    "must broadcast together": lambda: SparseMask.from_ranges(ints[:3], ints, 4),
    r"starts must broadcast to \[B, H, Sq\]": lambda: SparseMask.from_ranges(ints[0], ints, 4),
    "kv_len must be an int": lambda: SparseMask.from_ranges(ints, ints, 4.0),
    "q_len must lie between 0": lambda: SparseMask.from_function(torch.eq, 1, 1, -1, 4),
    "mask_mod must be a function": lambda: SparseMask.from_function(None, 1, 1, 4, 4),
    "one boolean.*got torch.int64": lambda: SparseMask.from_function(lambda *n: n[2], 1, 1, 4, 4),
    "mask must have dtype torch.bool": lambda: SparseMask.from_dense(x),
    "masks must broadcast to one shape": lambda: band(4, 1) & band(5, 1),
    "combines with another.*got Tensor": lambda: band(4, 1) | x.bool(),
    r"mask must broadcast to .* = \(2, 2, 4, 4\), got shape \(1, 1, 5, 5\)": lambda: (
        attnfuse_ops.attention(x, x, x, mask=band(5, 1))
    ),
    r"got shape \(1, 1, 4, 3\)": lambda: attnfuse_ops.attention(
        x, x, x, mask=SparseMask.from_ranges(ints * 0, ints, 3)
    ),
    "mask must be on q's device": lambda: attnfuse_ops.attention(
        x, x, x, mask=band(4, 1).to("meta")
    ),
    "go together": lambda: attention_forward(x, x, x, [], sparse_runs=band(4, 1)._runs),
    "must hold the tensors of a SparseMask": lambda: attnfuse_ops.attention(
        x, x, x, mask=SparseMask(*[ints.int()] * 3)
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    attnfuse_ops.attention(x, x, x, mask=band(4, 1))  # The memo must not let a near miss through.
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_its_tensors_hold_the_kernel_stays_in_bounds(seed):
    """This has its full force under tools/sanitize_cpu."""
    torch.manual_seed(seed)
    wild = torch.tensor([-(2**31), -1, 0, 1, 2, 5, 50, 96, 97, 150, 299, 2**30, 2**31 - 1]).int()
    q_len = (1, 70)[seed % 2]
    tensors = SparseMask.from_dense(torch.rand(q_len, 300) < 0.5)._tensors()
    mask = SparseMask(
        *(x.where(torch.rand(x.shape) < 0.6, wild[torch.randint(13, x.shape)]) for x in tensors)
    )
    q, k = torch.randn(1, 2, q_len, 8, requires_grad=True), torch.randn(1, 1, 300, 8)
    out = attnfuse_ops.attention(q, k, torch.ones_like(k), mask=mask, backend="cpu")
    assert (((out - 1).abs() < 1e-5) | (out == 0)).all()
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape
