"""The cache under torch.compile and torch.export."""

import copy
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.cache import attention_cached
from attnfuse_ops.cache.op import attention_centered, attention_compact
from tests.cache.harness import KINDS, over_the_kinds

COMPACT = {
    "int8": {"storage": torch.int8},
    "e4m3_paged": {"storage": torch.float8_e4m3fn, "page_size": 4},
    "bfloat16": {"storage": torch.bfloat16},
    "window": {"window": 40},
    "int8_paged_window": {"storage": torch.int8, "window": 40, "page_size": 4},
}
EVERY_KIND = KINDS | COMPACT
over_every_kind = pytest.mark.parametrize("paging", EVERY_KIND.values(), ids=EVERY_KIND)
over_the_extremes = pytest.mark.parametrize(
    "paging", [*KINDS.values(), COMPACT["int8_paged_window"]], ids=[*KINDS, "compact"]
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def new_cache(paging):
    return attnfuse_ops.KVCache(2, 251, 2, 8, dtype=torch.float32, **paging)


def tokens(count):
    return [torch.randn(2, heads, count, 8) for heads in (4, 2, 2)]


def step(q, k, v, cache, **options):
    return (
        attnfuse_ops.attention(q, k * 2, v, causal=True, window=(40, 0), cache=cache, **options) + 1
    )


@pytest.mark.sweep(
    each=[], always=lambda paging: paging not in (COMPACT["int8"], COMPACT["window"])
)
@over_every_kind
def test_a_prefill_a_chunk_and_200_steps_make_three_graphs(paging):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    with torch.inference_mode(bool(paging)):
        for _layer in range(2):
            ours, eager = new_cache(paging), new_cache(paging)
            for count in [20, 7, *[1] * 200]:
                new = tokens(count)
                torch.testing.assert_close(compiled(*new, ours), step(*new, eager))
            assert ours.lengths.tolist() == [227, 227]
    assert counter.frame_count <= 3


@over_the_extremes
@torch._dynamo.config.patch(error_on_recompile=True)
def test_packed_steps_of_any_mix_share_a_graph(paging):
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    ours, eager = new_cache(paging), new_cache(paging)
    for first, total in [(9, 14), (1, 6), (0, 3), (5, 5)]:
        new = [torch.randn(total, heads, 8) for heads in (4, 2, 2)]
        options = {"cu_seqlens_q": torch.tensor([0, first, total]), "slots": torch.randperm(2)}
        actual = compiled(*new, ours, layout="thd", **options)
        torch.testing.assert_close(actual, step(*new, eager, layout="thd", **options))


@over_the_extremes
def test_inductor_changes_the_cache_in_place(paging):
    def twice(q, k, v, cache):
        return step(step(q, k, v, cache), k, v, cache)

    ours, eager, new = new_cache(paging), new_cache(paging), tokens(3)
    actual, (code,) = run_and_get_code(torch.compile(twice, fullgraph=True), *new, ours)
    torch.testing.assert_close(actual, twice(*new, eager))
    torch.testing.assert_close(list(ours.buffers()), list(eager.buffers()))
    # Each call is handed the graph's own inputs, and nothing as large as a pool is allocated.
    assert len(re.findall(r"= attnfuse_ops\S+attention_c\w+\((arg\w+, ){3}", code)) == 2
    shapes = re.findall(r"empty_strided_cpu\((\(.*?\))", code)
    assert shapes and all(torch.Size(eval(shape)).numel() <= new[0].numel() for shape in shapes)


@over_the_extremes
def test_managing_a_cache_traces_too(paging):
    def speculate(q, k, v, cache, rejected, parents):
        out = step(q, k, v, cache)
        cache.rollback(rejected)
        cache.reorder(parents)
        cache.rollback(1)
        out = out + step(q, k, v, cache)
        cache.accept(rejected.flip(0), 5)
        cache.fork(1, 0, cache.lengths[1] - 1)
        out = out + step(q, k, v, cache)
        cache.free([0])
        return out

    compiled = torch.compile(speculate, backend="aot_eager", fullgraph=True)
    ours, eager = new_cache(paging), new_cache(paging)
    for parents in ([1, 1], [1, 0]):
        new, rest = tokens(6), (torch.tensor([2, 3]), torch.tensor(parents))
        torch.testing.assert_close(compiled(*new, ours, *rest), speculate(*new, eager, *rest))
        torch.testing.assert_close(ours.read(1), eager.read(1))


@pytest.mark.sweep(each=[])
@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize("count", [3, 30])
def test_a_score_mod_that_stays_a_function_traces_the_whole_step(count):
    def score_mod(score, batch, head, q_idx, kv_idx):
        return score + torch.lgamma(kv_idx + 1.0).sin()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    ours, whole = new_cache(COMPACT["int8_paged_window"]), new_cache(COMPACT["int8"])
    for n, call in ((70, step), (count, compiled), (count, compiled)):
        new = tokens(n)
        actual = call(*new, ours, score_mod=score_mod)
        torch.testing.assert_close(actual, step(*new, whole, score_mod=score_mod))


def test_listed_slots_trace():
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    ours, eager, new = new_cache({}), new_cache({}), tokens(2)
    for slots, batch in (([1, 0], 2), (1, 1), (0, 1)):
        new = [x[:batch] for x in new]
        actual = compiled(*new, ours, slots=slots)
        torch.testing.assert_close(actual, step(*new, eager, slots=slots))
    assert ours.lengths.tolist() == [4, 4]


def test_a_compiled_step_raises_when_the_cache_is_full():
    compiled, cache = torch.compile(step, backend="aot_eager", fullgraph=True), new_cache({})
    compiled(*tokens(200), cache)
    with pytest.raises(ValueError, match="the cache is full"):
        compiled(*tokens(200), cache)
    assert cache.lengths.tolist() == [200, 200]


def test_a_compiled_step_raises_the_pools_own_error():
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    with pytest.raises(attnfuse_core.OutOfPagesError, match="needs 6, and has 5 free"):
        compiled(*tokens(9), new_cache({"page_size": 4, "num_pages": 5}))


class Layer(torch.nn.Module):
    def __init__(self, paging):
        super().__init__()
        self.cache = new_cache(paging)

    def forward(self, q, k, v):
        return step(q, k, v, self.cache)


@over_the_extremes
@pytest.mark.parametrize("functional", [False, True], ids=["as_traced", "functional"])
def test_export(paging, functional, tmp_path):
    layer = Layer(paging)
    assert not layer.state_dict()
    length = {2: torch.export.Dim("length", min=1, max=64)}
    program = torch.export.export(copy.deepcopy(layer), (*tokens(5),), dynamic_shapes=[length] * 3)
    torch.export.save(program.run_decompositions({}) if functional else program, tmp_path / "x.pt2")
    loaded = torch.export.load(tmp_path / "x.pt2").module()
    for count in (9, 1, 50, 1, 4):
        new = tokens(count)
        torch.testing.assert_close(loaded(*new), layer(*new))


@over_the_kinds
@pytest.mark.parametrize("slots", [None, torch.tensor([1, 0])], ids=["own", "slots"])
def test_opcheck(paging, slots):
    cache = new_cache(paging)
    step(*tokens(5), cache)
    arguments = (*cache._store()[:5], slots, *tokens(3), [torch.randn(8)])
    torch.library.opcheck(attention_cached, arguments, {"causal": True})


def test_opcheck_with_all_of_the_fields():
    cache = new_cache({"storage": torch.int8, "window": 40})
    step(*tokens(60), cache)
    arguments = (*cache._store(), torch.tensor([1, 0]), *tokens(3), [])
    settings = {"causal": True, "window_left": 40}
    torch.library.opcheck(attention_centered, arguments, settings)
    torch.library.opcheck(attention_compact, (*arguments[:10], *arguments[11:]), settings)
