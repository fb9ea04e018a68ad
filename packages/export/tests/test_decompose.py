"""`attnfuse.decompose`: the same results from ATen operators alone."""

import subprocess
import sys

import pytest
import torch
from torch.export import export
from torch.testing import assert_close

import attnfuse_core
import attnfuse_export
import attnfuse_ops
from packages.export.tests import cases
from packages.export.tests.cases import Calling
from tests.conformance.table import TABLE

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def names_in(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


def decomposed(model, inputs, **more):
    program = attnfuse_export.decompose(export(model, inputs, **more))
    assert not [name for name in names_in(program) if "attnfuse" in name]
    return program


@pytest.mark.sweep(each=[], at_least=3)
@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_each_row(row):
    model, inputs, expected = cases.of_row(row, torch.float32)
    module = decomposed(model, inputs).module()
    torch.manual_seed(0)
    assert_close(module(*inputs), expected, **CLOSE)


@pytest.mark.sweep(each=[], always=lambda name: name == "window")
@pytest.mark.parametrize("name", cases.DYNAMIC)
def test_dynamic_shapes_stay_dynamic(name):
    torch.manual_seed(0)
    model = Calling(cases.DYNAMIC[name])
    program = decomposed(model, cases.dense(*cases.EXAMPLE), dynamic_shapes=cases.SHAPES)
    uses_sdpa = "aten.scaled_dot_product_attention.default" in names_in(program)
    assert uses_sdpa == (name in cases.FITTING)
    for sizes in cases.OTHER_SIZES:
        inputs = cases.dense(*sizes)
        assert_close(program.module()(*inputs), model(*inputs), **CLOSE)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.sinks = torch.nn.Linear(8, 24), torch.nn.Parameter(torch.zeros(4))

    def forward(self, x):
        x = attnfuse_ops.attention(*self.qkv(x).chunk(3, dim=-1), causal=True)
        return attnfuse_ops.attention(x, x, x, softcap=3.0, sinks=self.sinks)


LOAD_AND_RUN = """
import sys, torch
sys.modules.update(dict.fromkeys(["attnfuse", "attnfuse_core", "attnfuse_ops"]))  # Imports raise.
x, expected = torch.load(sys.argv[1])
torch.testing.assert_close(torch.export.load(sys.argv[2]).module()(x), expected)
"""


def test_it_loads_in_a_process_without_attnfuse(tmp_path):
    model, x, files = Block(), torch.randn(2, 4, 20, 8), [tmp_path / "x.pt", tmp_path / "m.pt2"]
    program = decomposed(model, (torch.randn(2, 4, 5, 8),), dynamic_shapes=[{2: cases.Dim("s")}])
    torch.save((x, model(x).detach()), files[0])
    torch.export.save(program, files[1])
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, *files], check=True)


def test_it_trains_and_leaves_the_first_program_and_later_ones_alone():
    model, x = Block(), torch.randn(2, 4, 5, 8)
    program = export(model, (x,))
    with torch.inference_mode():
        plain = attnfuse_export.decompose(program).module()
    gradients = [
        dict(zip(named, torch.autograd.grad(m(x).square().sum(), [*named.values()]), strict=True))
        for m in (model, plain)
        for named in [dict(m.named_parameters())]
    ]
    assert_close(*gradients, **CLOSE)
    for each in (program, program.run_decompositions({})):
        assert "attnfuse.attention_forward.default" in names_in(each)


class Cached(torch.nn.Module):
    def __init__(self, **kind):
        super().__init__()
        self.cache = attnfuse_ops.KVCache(3, 16, 2, 8, dtype=torch.float32, **kind)

    def forward(self, q, k, v, slots):
        return attnfuse_ops.attention(q, k, v, window=(4, 0), cache=self.cache, slots=slots)


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize(
    "kind", [{}, {"page_size": 4}, {"storage": torch.int8}, {"window": 4}], ids=str
)
def test_a_cache_still_advances(kind):
    model = Cached(**kind)
    plain = decomposed(Cached(**kind), (*cases.dense(2, 3, 3), torch.tensor([0, 1]))).module()
    for slots in torch.tensor([[2, 0], [0, 1], [1, 0]]):
        inputs = *cases.dense(2, 3, 3), slots
        assert_close(plain(*inputs), model(*inputs), **CLOSE)
    assert plain.cache.lengths.tolist() == [9, 6, 3]


def test_fp8_in_both_of_its_spellings():
    scales = torch.tensor([0.5, 1.5, 2.0])

    def attend(*qkv):
        stored = torch.ops.attnfuse.attention_fp8(scales, torch.bfloat16, *qkv, [])[0]
        return stored, attnfuse_ops.attention(*qkv, descale=(0.5, 1.5, 2.0), backend="reference")

    inputs = tuple(x.to(torch.float8_e4m3fn) for x in cases.dense(2, 5, 7))
    expected = attnfuse_ops.attention(*inputs, descale=(0.5, 1.5, 2.0), backend="reference")
    assert_close(decomposed(Calling(attend), inputs).module()(*inputs), (expected, expected))


def test_a_score_function_that_is_no_program():
    def attend(q, k, v):
        settings = {"score_mod": lambda s, b, h, i, j: s + j / 4, "backend": "reference"}
        return attnfuse_ops.attention(q, k, v, kv_lens=cases.lens(k), **settings)

    inputs = cases.dense(2, 5, 7)
    assert_close(decomposed(Calling(attend), inputs).module()(*inputs), attend(*inputs), **CLOSE)


def test_inside_a_branch():
    def attend(q, k, v):
        return torch.cond(q.sum() > 0, attnfuse_ops.attention, lambda q, k, v: q.clone(), (q, k, v))

    q, k, v = cases.dense(2, 5, 7)
    plain = decomposed(Calling(attend), (q, k.clone(), v.clone())).module()
    assert_close(plain(q.abs(), k, v), attnfuse_ops.attention(q.abs(), k, v), **CLOSE)


def test_an_op_that_stays_is_named():
    def attend(q, k, v):
        return attnfuse_ops.attention(q, k, v, mask=attnfuse_ops.SparseMask.from_dense(q[0, 0] > 0))

    with pytest.raises(attnfuse_core.UnsupportedError, match=r"attnfuse::sparse_\w+ has no form"):
        decomposed(Calling(attend), cases.dense(2, 5, 8))
    functional = export(Cached(), (*cases.dense(2, 3, 3), torch.tensor([0, 1])))
    with pytest.raises(
        attnfuse_core.UnsupportedError, match="attnfuse::attention_cached has no form"
    ):
        attnfuse_export.decompose(functional.run_decompositions({}))
    with pytest.raises(TypeError, match="got Block"):
        attnfuse_export.decompose(Block())
