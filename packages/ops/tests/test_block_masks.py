"""What a BlockMask means to the drop-in, and that it is converted again only when it changes."""

import gc
import io
import types

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils import checkpoint

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.masks import torch_private
from attnfuse_ops.masks.sparse import block_masks, intervals
from attnfuse_ops.masks.sparse.from_flex import as_sparse_mask
from packages.ops.tests.marks import needs_jit_trace

pytestmark = [
    pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]
N = 200
WINDOW = 9  # A test rebinds it.


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def conversions(monkeypatch):
    made, of_blocks = [], intervals.of_blocks
    monkeypatch.setattr(intervals, "of_blocks", lambda *x: made.append(x[2]) or of_blocks(*x))
    return made


def listing(seen):
    return seen.sum(-1).int(), seen.int().argsort(descending=True).int()


def all_partial(mask_mod, length=N):
    """Its function alone decides, whatever that reads later."""
    lists = listing(torch.ones(1, 1, *[-(-length // 128)] * 2, dtype=torch.bool))
    return BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, seq_lengths=(length, length))


def attend(x, blocks):
    return attnfuse_ops.flex_attention(x, x, x, block_mask=blocks)


def expected(x, mask_mod):
    return sdpa(x, x, x, create_mask(mask_mod, *x.shape[:3], x.shape[2], "cpu"))


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_full_blocks_are_seen_whole_as_by_compiled_torch():
    rows = torch.arange(3)
    lists = (listing(seen[None, None]) for seen in (rows[:, None] == rows, rows[:, None] > rows))
    blocks = BlockMask.from_kv_blocks(
        *next(lists), *next(lists), mask_mod=lambda b, h, i, j: i % 128 >= j % 128 + 2 * h
    )
    qkv = torch.randn(3, 2, 2, 384, 16).unbind()
    theirs = torch.compile(flex.flex_attention, fullgraph=True)(*qkv, block_mask=blocks)
    assert_close(attnfuse_ops.flex_attention(*qkv, block_mask=blocks), theirs)
    assert_close(compiled(attnfuse_ops.flex_attention, "inductor")(*qkv, block_mask=blocks), theirs)


@pytest.mark.parametrize("size", [128, (16, 50), (48, 1), (7, 64), (100, 200), 1024])
@pytest.mark.parametrize("planes", [(), (2, 1), (1, 3)])
def test_the_function_acts_in_partial_blocks_alone_whatever_their_size(size, planes):
    height, width = size if isinstance(size, tuple) else (size, size)
    kinds = torch.randint(3, (*planes, -(-270 // height), -(-300 // width)))
    each = kinds[..., torch.arange(270)[:, None] // height, torch.arange(300) // width]
    each, noise = each.expand(2, 3, -1, -1), torch.rand(2, 3, 270, 300) < 0.5
    places = torch.arange(300).where(each == 1, 10**6)  # Elsewhere, asking would raise.
    lists = *listing(kinds == 1), *listing(kinds == 2)
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size, seq_lengths=(270, 300))
    q, k = torch.empty(2, 3, 270, 8), torch.empty(2, 3, 300, 8)

    def dense(mask_mod):
        return as_sparse_mask(blocks, mask_mod, q, k).to_dense().expand_as(each)

    assert torch.equal(dense(None), each > 0)
    seen = dense(lambda b, h, i, j: noise[b, h, i, places[b][h][i, j]])
    assert torch.equal(seen, (each == 2) | (each == 1) & noise)


@pytest.mark.parametrize("made_for", [(1, N), (N, 1), (N + 1, N), (N, N - 1)])
def test_other_lengths_raise_as_in_torch(made_for):
    x = torch.randn(1, 2, N, 16)
    for mask_mod in (flex.noop_mask, lambda b, h, i, j: i >= j):
        blocks = create_block_mask(mask_mod, None, None, *made_for, "cpu")
        with pytest.raises((ValueError, RuntimeError), match="block_mask was created for"):
            flex.flex_attention(x, x, x, block_mask=blocks)
        for call in (attend, torch.compile(attend, backend="aot_eager")):
            with pytest.raises((ValueError, RuntimeError), match=f"made for {made_for[0]} queries"):
                call(x, blocks)


def test_torchs_block_of_any_size_fits_every_length():
    lists = listing(torch.ones(1, 1, 1, 1, dtype=torch.bool))
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=2**30, seq_lengths=(1, 1))
    for length in (0, 5, N):
        x = torch.randn(1, 2, length, 8)
        blocks.mask_mod = flex.noop_mask
        assert_close(attend(x, blocks), sdpa(x, x, x))
        blocks.mask_mod = lambda b, h, i, j: i >= j
        assert_close(attend(x, blocks), sdpa(x, x, x, is_causal=True))


def _in_place(b, h, i, j):
    distance = i - j
    alias = distance.long()
    distance += 3
    seen = torch.ones_like(distance, dtype=torch.bool)
    seen &= alias >= 0
    return seen


def _unpacking(b, h, i, j):
    first, end = BOUNDS[i]
    return (first <= j) & (j <= end) | (BOUNDS[j].max(dim=0).values == i)


BOUNDS = torch.stack([torch.arange(N) // 2, torch.arange(N)], dim=1)
NOISE, GATE = torch.rand(2, N, N) < 0.5, torch.nn.Parameter(torch.randn(N))
FUNCTIONS = {
    "in place": _in_place,
    "several results": _unpacking,
    "rows": lambda b, h, i, j: NOISE[b][i][j] | NOISE[1].T[i - j, -1],
    "slices": lambda b, h, i, j: NOISE[:, i, j].any() & NOISE[..., j][h, i],
    "attributes": lambda b, h, i, j: i >= torch.tensor(3, dtype=i.dtype, device=j.device) * j,
    "kinds": lambda b, h, i, j: i >= j if torch.is_tensor(i) and not i.is_cuda else i < j,
    "floats": lambda b, h, i, j: (i.float() // 1.6 - j).clamp(min=-torch.inf, max=9).abs() < 8.5,
    "keywords": lambda b, h, i, j: torch.div(i, other=7, rounding_mode="floor") >= 30 - j // 7,
    "stacked": lambda b, h, i, j: torch.stack([i, j, h]).sum() % 3 > 0,
    "a captured index": lambda b, h, i, j: i + BOUNDS[BOUNDS[9, 0], 1] >= j,
    "a parameter": lambda b, h, i, j: GATE[i] >= GATE[j],
    "a constant": lambda b, h, i, j: torch.tensor(True),
    "torch's joins": flex.and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: ~(j == 3)),
}


@pytest.mark.sweep(each=[], at_least=4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_means_what_it_does_to_torch(name, conversions):
    x, blocks = torch.randn(2, 2, N, 8), all_partial(FUNCTIONS[name])
    for call in (attend, attend, compiled(attend)):
        assert_close(call(x, blocks), expected(x, FUNCTIONS[name]))
    assert len(conversions) <= 2


def test_a_mask_is_shared_by_the_sequences_and_heads_that_it_does_not_tell_apart(conversions):
    for name in ("torch's joins", "rows", "stacked"):
        attend(torch.randn(2, 3, N, 8), all_partial(FUNCTIONS[name]))
    assert [shape[:2] for shape in conversions] == [[1, 1], [2, 1], [1, 3]]


@pytest.mark.parametrize("mode", ["eager", "compiled", "inference"])
def test_it_is_converted_again_only_when_something_that_it_reads_changes(
    mode, conversions, monkeypatch
):
    with torch.inference_mode(mode == "inference"):
        x, state = torch.randn(1, 2, N, 8), types.SimpleNamespace(first=2, share=0.5)
        documents, noise, offset = torch.arange(N) // 70, torch.rand(N, N) < 0.9, torch.tensor(0)
        array = noise.numpy()

        def mask_mod(b, h, i, j):
            near = (documents[i] == documents[j]) & ((i + offset - j).abs() < WINDOW)
            return near & noise[i, j] | (j < state.first) | (j > i * state.share + 90)

        def rebind():
            nonlocal documents
            documents = torch.arange(N) // 30

        def shorten():
            blocks.kv_num_blocks.data[..., 0] = 0

        blocks, call = all_partial(mask_mod), compiled(attend) if mode == "compiled" else attend
        changes = [
            lambda: None,
            lambda: offset.add_(2),
            lambda: documents.data.div_(2, rounding_mode="floor"),
            lambda: array.__setitem__((N - 1, N - 1), not array[-1, -1]),
            rebind,
            lambda: monkeypatch.setitem(globals(), "WINDOW", 20),
            lambda: setattr(state, "first", 5),
            lambda: setattr(state, "share", 0.25),
            shorten,
        ]
        for count, change in enumerate(changes, 1):
            change()
            right = expected(x, mask_mod)
            right[:, :, : 128 * (change is shorten)] = 0
            for _ in "layers"[:2]:
                assert_close(call(x, blocks), right)
            assert len(conversions) == count


def test_only_the_elements_that_it_read_of_a_dense_mask_are_watched(conversions):
    x, distance = torch.randn(1, 1, 512, 8), torch.arange(512)[:, None] - torch.arange(512)
    band = ((distance >= 0) & (distance < 9)).T.contiguous().T
    blocks = create_block_mask(lambda b, h, i, j: band[i, j], None, None, 512, 512, "cpu")
    before = attend(x, blocks)
    band[0, 511] = True  # Its block is not listed.
    assert torch.equal(attend(x, blocks), before) and len(conversions) == 1
    band[0, 511] = False
    for place in ((0, 127), (128, 0), (511, 256), (511, 511)):
        band[place] ^= True
        assert_close(attend(x, blocks), sdpa(x, x, x, band))
    assert len(conversions) == 5


def test_conversions_go_when_their_block_mask_does():
    gc.collect()
    count, blocks = len(block_masks._MEMO), all_partial(FUNCTIONS["rows"])
    attend(torch.randn(1, 1, N, 8), blocks)
    assert len(block_masks._MEMO) == count + 1
    del blocks
    assert len(block_masks._MEMO) == count


def test_new_masks_and_lengths_make_no_new_graph():
    graphs = []
    # Without `fullgraph`, where a size that depends on data would by default break the graph.
    call = torch.compile(attend, backend=lambda x, _: graphs.append(x) or x, dynamic=True)
    for length in (300, 400, 500):
        x, ids = torch.randn(1, 2, length, 8), torch.randint(4, (length,)).sort().values

        def mask_mod(b, h, i, j, ids=ids):
            return ids[i] == ids[j]

        blocks = create_block_mask(mask_mod, None, None, length, length, "cpu")
        assert_close(call(x, blocks), expected(x, mask_mod))
    assert len(graphs) == 1 and "attention_forward" in graphs[0].code


def test_a_function_that_breaks_the_graph_still_works():
    def mask_mod(b, h, i, j):
        torch._dynamo.graph_break()
        return i + BOUNDS[BOUNDS[9, 0]][1] >= j

    x, call = torch.randn(1, 2, N, 8), torch.compile(attend, backend="aot_eager")
    for each in (FUNCTIONS["a captured index"], mask_mod):
        assert_close(call(x, all_partial(each)), expected(x, each))
    assert not torch._C._len_torch_function_stack()


def test_compiled_layers_may_share_a_number_that_changes():
    x, state = torch.randn(1, 2, N, 8), types.SimpleNamespace()
    blocks = all_partial(lambda b, h, i, j: (j <= i * state.share) & (i - j < state.window))
    call = compiled(lambda x: attend(attend(x, blocks), blocks), dynamic=True)
    same_floats = types.SimpleNamespace(share=0.9, window=70)
    for state.share, state.window in ((0.9, 50), (0.9, 70), (0.8, 70)):
        with torch.compiler.set_stance("fail_on_recompile" if state == same_floats else "default"):
            assert_close(call(x), expected(expected(x, blocks.mask_mod), blocks.mask_mod))


@pytest.mark.sweep(each=[], always=lambda backend: backend != "inductor")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_can_be_built_in_compiled_code_and_checkpointed_there(backend):
    def model(x, tokens):
        ids, n = (tokens == 0).cumsum(0), x.shape[2]
        blocks = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, n, n, "cpu")
        return checkpoint.checkpoint(attend, attend(x, blocks), blocks, use_reentrant=False)

    x, call = torch.randn(1, 2, N, 8, requires_grad=True), compiled(model, backend)
    for tokens in torch.randint(40, (2, N)):
        outs = call(x, tokens), model(x, tokens)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.parametrize("policy", list(checkpoint.CheckpointPolicy)[:4])
def test_its_first_use_may_be_under_selective_checkpointing(policy):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: policy)

    def mask_mod(b, h, i, j):
        return NOISE[b][i, j] & (i - j < 50 + policy.value)

    x, blocks = torch.randn(2, 2, N, 8, requires_grad=True), all_partial(mask_mod)
    out = checkpoint.checkpoint(attend, x, blocks, use_reentrant=False, context_fn=contexts)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected(x, mask_mod))))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_one_that_was_built_and_used_in_inference_mode_can_train(is_compiled):
    x, call = torch.randn(1, 2, N, 8), compiled(attend) if is_compiled else attend
    with torch.inference_mode():
        ids = torch.arange(N) // 30
        blocks = all_partial(lambda b, h, i, j: ids[i] == ids[j])
        call(x, blocks)
    outs = call(x.requires_grad_(), blocks), expected(x, blocks.mask_mod)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


def test_under_torch_func():
    xs, ids = torch.randn(3, 1, 2, N, 8), torch.randint(4, (3, N)).sort().values
    blocks = all_partial(None)

    def loss(x, ids, ours):
        blocks.mask_mod = lambda b, h, i, j: ids[i] == ids[j]
        return (attend(x, blocks) if ours else sdpa(x, x, x, ids[:, None] == ids)).sin().sum()

    each = [torch.func.grad(loss)(*sample, False) for sample in zip(xs, ids, strict=True)]
    assert_close(torch.vmap(torch.func.grad(loss), (0, 0, None))(xs, ids, True), torch.stack(each))


class Documents(torch.nn.Module):
    """Its function reads an input of the model, and a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.tensor(30))
        self.blocks, self.ids = all_partial(self.mask_mod), []

    def mask_mod(self, b, h, i, j):
        (ids,) = self.ids
        return ((ids // 2)[b, i] == (ids // 2)[b, j]) & ((i - j).abs() < self.window)

    def forward(self, x, ids):
        self.ids.append(ids)
        out = attend(x, self.blocks)
        self.ids.pop()
        return out


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", [pytest.param("jit", marks=needs_jit_trace), "export", "strict export"]
)
def test_a_traced_model_follows_what_the_function_reads(way):
    def inputs(batch):
        return torch.randn(batch, 2, N, 8), torch.randint(9, (batch, N)).sort().values

    model, file = Documents(), io.BytesIO()
    if way == "jit":
        torch.jit.save(torch.jit.trace(model, inputs(1)), file)
    else:
        shapes = [{0: torch.export.Dim("batch", max=64)}] * 2
        program = torch.export.export(
            model, inputs(2), None, dynamic_shapes=shapes, strict=way != "export"
        )
        torch.export.save(program, file)
    file.seek(0)
    loaded = torch.jit.load(file) if way == "jit" else torch.export.load(file).module()
    loaded.window.fill_(7)
    x, ids = inputs(3)
    near = (torch.arange(N)[:, None] - torch.arange(N)).abs() < 7
    seen = (ids[:, None, :, None] // 2 == ids[:, None, None] // 2) & near
    assert_close(loaded(x, ids), sdpa(x, x, x, seen))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@needs_jit_trace
def test_jit_trace_follows_lists_that_the_model_builds():
    def model(x, seen):
        return attend(x, BlockMask.from_kv_blocks(*listing(seen), compute_q_blocks=False))

    x, seen = torch.randn(1, 2, 256, 8), torch.ones(1, 1, 2, 2, dtype=torch.bool)
    traced, other = torch.jit.trace(model, (x, seen)), seen.tril()
    dense = other.repeat_interleave(128, dim=2).repeat_interleave(128, dim=3)
    assert_close(traced(x, other), sdpa(x, x, x, dense))


@needs_jit_trace
def test_a_function_that_cannot_be_recorded_is_converted_at_each_call(conversions):
    offset, x = torch.tensor(0), torch.randn(1, 2, N, 8)
    causal = torch.jit.trace(torch.ge, (offset, offset))
    blocks = all_partial(lambda b, h, i, j: causal(i + offset, j))
    with pytest.warns(attnfuse_core.FallbackWarning, match="from outside Python"):
        for _ in range(2):
            assert_close(attend(x, blocks), expected(x, lambda b, h, i, j: i + offset >= j))
            offset.add_(5)
    with pytest.raises(attnfuse_core.UnsupportedError, match="mask_mod can't be traced"):
        torch.jit.trace(lambda x: attend(x, blocks), x)


def test_a_write_through_a_view_reaches_its_base():
    def mask_mod(b, h, i, j):
        distance = i - j
        distance[None].add_(3)
        return distance >= 0

    x = torch.randn(1, 2, N, 8)
    with pytest.warns(attnfuse_core.FallbackWarning, match="writes to a tensor"):
        assert_close(attend(x, all_partial(mask_mod)), expected(x, mask_mod))


def test_bad_functions_and_lists_name_their_cause():
    x, causal = torch.randn(2, 2, N, 8), lambda b, h, i, j: i >= j
    for message, blocks in {
        "one boolean.*got torch.int64": all_partial(lambda b, h, i, j: i - j),
        "one boolean.*got True": all_partial(lambda b, h, i, j: True),
        "data-dependent control flow": all_partial(lambda b, h, i, j: i >= j and j > 3),
        "out of bounds": all_partial(lambda b, h, i, j: NOISE[0, i, j + 1]),
        "batch and heads must each be 1": create_block_mask(causal, 3, None, N, N, "cpu"),
        "sliced BlockMask": all_partial(causal)[0],
    }.items():
        with pytest.raises((ValueError, TypeError, RuntimeError, IndexError), match=message):
            attend(x, blocks)
    blocks = block_masks.Blocks(
        listing(x[0, 0, :1, :1] < 9), [N, N], [], torch.empty(1, 1, N, N, 0)
    )
    with pytest.raises(ValueError, match=r"only torch's operators, got torch.os.getcwd"):
        block_masks.sparse_from_blocks(*blocks, '[["torch.os.getcwd", [], {}], ["value", 4]]', [])


def test_torchs_private_names_still_hide_a_computation():
    class Forbidding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError

    with torch_private.FakeTensorMode(), Forbidding(), torch_private.unwatched():
        assert torch.ones(2).tolist() == [1, 1]


@needs_jit_trace
def test_sizes_are_ints_outside_jit_trace():
    def size_of(x):
        with torch_private.outside_jit_trace():
            assert type(x.shape[0]) is int
        return x * x.shape[0]

    assert torch.jit.trace(size_of, torch.ones(2))(torch.ones(3)).tolist() == [3, 3, 3]
