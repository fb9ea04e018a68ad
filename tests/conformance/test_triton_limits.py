"""What the table does not ask of the Triton kernels, in Triton's interpreter."""

import pytest
import torch

import attnfuse_ops
import attnfuse_triton
from attnfuse_core import Options, Problem, Tensors
from attnfuse_triton.tiles import Tile, tile_for
from tests.conformance import interpreter
from tests.conformance.check import check
from tests.conformance.long_cases import LONG_ROWS, trains
from tests.conformance.table import CAUSAL, Row

pytestmark = interpreter.MARKS

ONE_HEAD = {"batch": 1, "heads": (1, 1), "dims": (16, 16)}
SMALL_TILES = {
    "window": Row(**ONE_HEAD, lengths=(50, 75), options={"window": (35, 3)}),
    "fewer_keys": Row(**ONE_HEAD, lengths=(70, 37), options=CAUSAL),
    "dropout": Row(**ONE_HEAD, lengths=(35, 37), options={"dropout": 0.4}),
    "bias_per_head": Row(batch=1, dims=(16, 16), lengths=(33, 20), bias="1h11", sinks=True),
    "sparse": Row(**ONE_HEAD, lengths=(140, 40), mask="11qk", sparse="blocks", bias="111k"),
    "sparse_decode": Row(batch=1, heads=(3, 1), lengths=(9, 140), mask="11qk", sparse="noise"),
    "decode_strided": Row(**ONE_HEAD, lengths=(3, 40), storage="reversed"),
    "decode_over_tiles": Row(
        batch=1, heads=(7, 1), dims=(16, 16), lengths=(5, 40), options=CAUSAL, alibi="h"
    ),
}


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    interpreter.hurry(monkeypatch)


@pytest.mark.parametrize("row", SMALL_TILES.values(), ids=SMALL_TILES)
def test_smallest_tiles(row, monkeypatch):
    interpreter.use_tile(monkeypatch, Tile(16, 16, 4, 1, descriptors=True))
    check(row, torch.float16, True, "triton", draws=4)


@pytest.mark.sweep(each=[], always=lambda name: name == "causal")
@pytest.mark.parametrize("name", LONG_ROWS)
def test_long_rows_fill_the_pipeline_of_sm90s_tiles(name, monkeypatch):
    from attnfuse_triton import launch, passes
    from attnfuse_triton.kernels import ranges

    interiors, steps, run = [], ranges.steps, launch.run

    def counted_steps(walk, edge):
        count = steps(walk, edge)
        interiors.append(0 if edge else count.handle.data.item())
        return count

    def checked_run(problem, stage, *rest):
        interiors.clear()
        run(problem, stage, *rest)
        if interiors:  # Not every kernel walks.
            walks.append(max(interiors) > tile_for(problem, stage).stages)

    walks = []
    monkeypatch.setattr(ranges, "steps", counted_steps)
    monkeypatch.setattr(launch, "run", checked_run)
    monkeypatch.setattr(passes, "multiprocessors", lambda problem: 132)
    check(LONG_ROWS[name], torch.float16, trains(LONG_ROWS[name]), "triton", draws=2)
    assert walks and all(walks)


def test_splits_keep_their_weights_under_a_bias_of_finfo_min():
    v = torch.randn(1, 1, 700, 16)  # Two splits, of unequal lengths.
    q, bias = torch.randn(1, 1, 1, 16), torch.full((700,), torch.finfo(torch.float32).min)
    out = attnfuse_ops.attention(q, v, v, bias=bias, backend="triton")
    torch.testing.assert_close(out, v.mean(2, keepdim=True))


@pytest.fixture
def visits(monkeypatch):
    """For each tile that a walk visits, whether it is masked."""
    from attnfuse_triton.kernels import ranges

    visits, tile_at = [], ranges.tile_at

    def spy(walk, step, edge):
        tile = tile_at(walk, step, edge)
        visits.append(bool(edge))
        return tile

    monkeypatch.setattr(ranges, "tile_at", spy)
    return visits


def test_walks_visit_what_is_visible_and_mask_only_what_is_cut(visits, monkeypatch):
    interpreter.use_tile(monkeypatch, Tile(16, 16, 4, 1))
    q, k = (torch.randn(1, 1, length, 16, requires_grad=True) for length in (64, 128))
    call = {"causal": True, "window": (40, None), "kv_lens": torch.tensor([96])}
    attnfuse_ops.attention(q, k, k, **call, backend="triton").sum().backward()

    distance = torch.arange(96) - torch.arange(32, 96)[:, None]
    tiles = ((distance <= 0) & (distance >= -40)).view(4, 16, 6, 16).sum((1, 3))
    whole, cut = (tiles == 256).sum(), ((tiles > 0) & (tiles < 256)).sum()
    # Forward walks once, and backward twice.
    assert (visits.count(False), visits.count(True)) == (3 * whole, 3 * cut)


def test_a_sparse_mask_skips_hidden_blocks_and_masks_only_partial_ones(visits, monkeypatch):
    interpreter.use_tile(monkeypatch, Tile(128, 128, 4, 1))
    document = (torch.arange(640) >= 300).int()
    dense = torch.stack([document[:, None] == document, document[:, None] < document])
    q, k = (torch.randn(1, heads, 640, 16, requires_grad=True) for heads in (2, 1))
    mask = attnfuse_ops.SparseMask.from_dense(dense)
    attnfuse_ops.attention(q, k, k, mask=mask, backend="triton").sum().backward()

    blocks = dense.view(2, 5, 128, 5, 128).sum((2, 4)) / 128**2
    whole, cut = (blocks == 1).sum(), ((blocks > 0) & (blocks < 1)).sum()
    assert (visits.count(False), visits.count(True)) == (3 * whole, 3 * cut)


def test_a_sparse_mask_under_a_bias_of_finfo_min():
    """Backward then counts each query's keys again."""
    mask = {"mask": "11qk", "sparse": "blocks", "bias": "11qk", "bias_fill": "min"}
    check(Row(**ONE_HEAD, lengths=(40, 300), **mask), torch.bfloat16, True, "triton")


def test_a_sparse_masks_tensors_may_have_any_strides():
    x = torch.randn(2, 2, 40, 16)
    mask = attnfuse_ops.SparseMask.from_dense(torch.rand(2, 2, 40, 40) < 0.5)
    strided = attnfuse_ops.SparseMask(*[x.mT.contiguous().mT for x in mask._tensors()])
    torch.testing.assert_close(
        attnfuse_ops.attention(x, x, x, mask=strided, backend="triton"),
        torch.nn.functional.scaled_dot_product_attention(x, x, x, mask.to_dense()),
    )


@pytest.fixture
def fenced(monkeypatch):
    """Fails any load or store outside the tensors that a launch was given."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from attnfuse_triton import direct

    storages, run = [], direct.run

    def fenced_run(device, plan, constants, tensors):
        storages[:] = [x.untyped_storage() for x in tensors if x is not None]
        run(device, plan, constants, tensors)

    def fence(name, mask_at):
        access = getattr(builder, name)

        def checked(*arguments):
            touched = arguments[0].data[arguments[mask_at].data.astype(bool)]
            inside = sum(
                (touched >= s.data_ptr()) & (touched < s.data_ptr() + s.nbytes()) for s in storages
            )
            assert inside.all()
            return access(*arguments)

        monkeypatch.setattr(builder, name, checked)

    monkeypatch.setattr(direct, "run", fenced_run)
    fence("create_masked_load", 1)
    fence("create_masked_store", 2)
    interpreter.use_tile(monkeypatch, Tile(32, 32, 4, 1))


WILD = torch.tensor([-5, 2**40, 7, -(2**40)])


@pytest.mark.parametrize("wild", ["lengths", "offsets", "pages", "sparse"])
def test_bad_lengths_stay_inside_the_tensors(wild, fenced):
    """On a GPU, only an assertion on the device stands between these and the kernels."""
    x, bias = torch.randn(3, 1, 20, 16), torch.randn(3, 1, 20, 20)
    options = Options(causal=True, gradients="q,k,v,bias0")
    tensors = Tensors(x, x, x, [bias], q_lens=WILD[:3], kv_lens=WILD[:3])
    if wild == "offsets":
        x, offsets = torch.randn(30, 1, 16), torch.tensor([-5, 25, 2**40, 7])
        tensors = Tensors(x, x, x, [bias], cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        options = options._replace(layout="thd", max_seqlen_q=20, max_seqlen_kv=20)
    elif wild == "pages":
        tensors = Tensors(x, x, x, kv_lens=WILD[:3], page_table=WILD.expand(3, 4))
        options = Options()
    elif wild == "sparse":
        values = torch.tensor([-(2**31), -5, 0, 0, 1, 2, 3, 128, 2**31 - 1], dtype=torch.int32)
        shapes = {
            "sparse_queries": (3, 1, 20, 5),
            "sparse_keys": (3, 1, 2, 20),
            "sparse_runs": (4, 4),
        }
        lists = {name: values[torch.randint(9, shape)] for name, shape in shapes.items()}
        lists["sparse_queries"][0, ..., 3:] = lists["sparse_keys"][0].mT[:] = values[[0, -1]]
        lists["sparse_runs"][-1] = values[[0, 0, -1, 4]]  # So that the first sequence has an edge.
        tensors = Tensors(x, x, x, [bias], **lists)
    problem = Problem.of(tensors, options)
    outputs = attnfuse_triton.forward(problem, tensors)
    if problem.training:
        attnfuse_triton.backward(problem, tensors, outputs, x, None)
    assert outputs.out.isfinite().all()


def test_offsets_beyond_32_bits(monkeypatch):
    interpreter.use_tile(monkeypatch, Tile(64, 64, 4, 1))
    # Never touched but for these rows, so it takes address space and no memory.
    room = torch.empty(40 * 2**26, dtype=torch.float16)
    x = room.as_strided((1, 1, 40, 16), (0, 0, 2**26, 1)).normal_()
    expected = attnfuse_ops.attention(*[x.contiguous()] * 3, causal=True, backend="triton")
    assert torch.equal(attnfuse_ops.attention(x, x, x, causal=True, backend="triton"), expected)


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(0, 8), (8, 0)])
def test_empty_head_dims(head_dim, v_head_dim):
    q, v = torch.randn(1, 1, 5, head_dim), torch.randn(1, 1, 5, v_head_dim)
    torch.testing.assert_close(
        attnfuse_ops.attention(q, q, v, return_lse=True, backend="triton"),
        attnfuse_ops.attention(q, q, v, return_lse=True, backend="reference"),
    )


def test_automatic_selection_never_picks_the_interpreter():
    x = torch.randn(1, 1, 4, 16)
    explanation = attnfuse_ops.explain(x, x, x)
    assert explanation.backend != "triton"
    assert "only backend='triton'" in explanation.refused["triton"][0]
    assert attnfuse_ops.explain(x, x, x, backend="triton").kernel == "decode, interpreted"
