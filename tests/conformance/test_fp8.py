"""FP8 inputs without cuDNN. test_cudnn.py and test_cudnn_gpu.py have them with it."""

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.runtime import plans
from tests.conformance.fp8_cases import FP8, ROWS, check_fp8, quantized
from tests.conformance.table import TABLE

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
MORE_ROWS = ROWS | {name: TABLE[name] for name in ("softcap_hiding_bias", "alibi", "mask")}


@pytest.mark.parametrize("backend", ["reference", None])
@pytest.mark.parametrize("row", MORE_ROWS.values(), ids=MORE_ROWS)
def test_it_is_attention_on_the_scaled_values(row, backend):
    check_fp8(row, backend, torch.bfloat16)


@pytest.mark.sweep(each=[], always=lambda compiler: compiler != "inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_traces(compiler):
    torch.compiler.reset()
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend=compiler)
    check_fp8(ROWS["causal"], None, torch.bfloat16, attention=compiled)


def test_opcheck():
    q, k, v = torch.randn(3, 1, 2, 5, 16).to(FP8)
    arguments = torch.rand(3) + 1, torch.float16, q, k, v, []
    # Its test of the schema compares inputs with ops that FP8 lacks.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(torch.ops.attnfuse.attention_fp8.default, arguments, test_utils=checks)


def test_wider_copies_are_announced_and_never_forced_on_a_backend():
    call, _ = quantized(ROWS["plain"], "cpu")
    plans.forget()
    with pytest.warns(
        attnfuse_core.FallbackWarning, match=r"FP8 attention on torch\.bfloat16 copies"
    ):
        attnfuse_ops.attention(**call)
    explanation = attnfuse_ops.explain(**call)
    assert explanation.kernel.endswith("on torch.bfloat16 copies")
    assert explanation.refused[explanation.backend] == ["does not support FP8 inputs"]
    with pytest.raises(attnfuse_core.UnsupportedError, match="cpu refuses: does not support FP8"):
        attnfuse_ops.attention(**call, backend="cpu")


def test_autocast_names_the_output_dtype():
    call, _ = quantized(ROWS["plain"], "cpu")
    with torch.autocast("cpu", torch.float16):
        out = attnfuse_ops.attention(**call)
    assert out.dtype == torch.float16
    torch.testing.assert_close(out.bfloat16(), attnfuse_ops.attention(**call), rtol=0, atol=2**-6)


@pytest.mark.parametrize("name", ["q", "descale"])
def test_gradients_are_refused(name):
    call, _ = quantized(ROWS["plain"], "cpu")
    (call["q"] if name == "q" else call["descale"][1]).requires_grad_()
    for function in (attnfuse_ops.attention, attnfuse_ops.explain):
        with pytest.raises(
            attnfuse_core.UnsupportedError, match=f"no gradients, but {name} requires"
        ):
            function(**call)
    with torch.no_grad():
        assert attnfuse_ops.attention(**call).isfinite().all()
