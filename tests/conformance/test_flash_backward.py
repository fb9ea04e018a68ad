"""`backward="flash"`. torch's CPU kernel takes the same `out` and `lse` as its GPU one does."""

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_core import Gpu, Problem
from attnfuse_ops import explain_problem
from tests.conformance.check import check, run
from tests.conformance.cudnn_model import modelled_gpu
from tests.conformance.table import TABLE, arguments, with_flash_backward

ROWS = {name: row for name, row in TABLE.items() if not (row.bias or row.mask or row.rooms)}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_after_the_cpu_kernel(row):
    check(with_flash_backward(row), torch.bfloat16, True, "cpu")


@pytest.mark.parametrize("name", ["causal", "grouped", "sbhd", "head_dim_256"])
def test_after_cudnn_which_builds_no_backward(name):
    with modelled_gpu(arch=80) as graphs:
        check(with_flash_backward(TABLE[name]), torch.float16, True, "cudnn")
    assert {graph.backward for graph in graphs} == {False}


@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_kernel_is_what_runs(compiled):
    attention = attnfuse_ops.attention
    if compiled:
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
    call = arguments(TABLE["grouped"], torch.float32)
    expected = run(attnfuse_ops.attention, call, "qkv", torch.float32)
    call |= {"backward": "flash"}
    torch.testing.assert_close(run(attention, call, "qkv", torch.float32), expected)
    with torch.profiler.profile() as profile:
        run(attention, call, "qkv", torch.float32)
    ran = [event.name for event in profile.events() if "flash_attention" in event.name]
    assert ran == ["aten::_scaled_dot_product_flash_attention_for_cpu_backward"]


@pytest.mark.parametrize(
    ("name", "feature"),
    [("dropout", "dropout"), ("bias", "a bias"), ("packed_causal", "a sliding window")],
)
def test_a_refusal_names_the_option(name, feature):
    call = arguments(with_flash_backward(TABLE[name]), torch.float32)
    with pytest.raises(
        attnfuse_core.UnsupportedError, match=f"backward='flash' does not support {feature}"
    ):
        run(attnfuse_ops.attention, call, "qkv", torch.float32)


def test_on_a_gpu_it_follows_cudnn_and_is_never_another_kernel():
    problem = Problem(torch.device("cuda", 0), torch.bfloat16, 2, 8, 8, 512, 512, 128, 128, 0.1)
    problem = problem._replace(gpu=Gpu(90, 92400, False), gradients=("q",), backward="flash")
    assert str(explain_problem(problem)).startswith("runs on cudnn (sdpa, then torch's flash back")
    for change in ({"dtype": torch.float32}, {"right": 0, "align": "top_left", "q_len": 64}):
        with pytest.raises(attnfuse_core.UnsupportedError, match="backward='flash' needs"):
            explain_problem(problem._replace(**change))
