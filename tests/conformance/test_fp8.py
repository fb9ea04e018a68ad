"""FP8 inputs without cuDNN. test_cudnn.py and test_cudnn_gpu.py have them with it."""

import pytest
import torch

import attnfuse
from attnfuse_cli import main
from attnfuse_ops.runtime import plans
from tests.conformance.fp8_cases import FP8, ROWS, check_fp8, quantized
from tests.conformance.table import TABLE

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse.FallbackWarning")
MORE_ROWS = ROWS | {name: TABLE[name] for name in ("softcap_hiding_bias", "alibi", "mask")}


@pytest.mark.parametrize("backend", ["reference", None])
@pytest.mark.parametrize("row", MORE_ROWS.values(), ids=MORE_ROWS)
def test_it_is_attention_on_the_scaled_values(row, backend):
    check_fp8(row, backend, torch.bfloat16)


@pytest.mark.sweep(each=[], always=lambda compiler: compiler != "inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_traces(compiler):
    torch.compiler.reset()
    compiled = torch.compile(attnfuse.attention, fullgraph=True, backend=compiler)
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
    with pytest.warns(attnfuse.FallbackWarning, match=r"FP8 attention on torch\.bfloat16 copies"):
        attnfuse.attention(**call)
    explanation = attnfuse.explain(**call)
    assert explanation.kernel.endswith("on torch.bfloat16 copies")
    assert explanation.refused[explanation.backend] == ["does not support FP8 inputs"]
    with pytest.raises(attnfuse.UnsupportedError, match="cpu refuses: does not support FP8"):
        attnfuse.attention(**call, backend="cpu")


@pytest.mark.parametrize(("arch", "backend"), [("sm90", "cudnn (sdpa_fp8)"), ("sm80", "copies")])
def test_the_explain_command(arch, backend, capsys):
    main(["explain", "--arch", arch, "--cudnn", "9.24", "--fp8", "--causal"])
    assert backend in capsys.readouterr().out.splitlines()[0]


def test_autocast_names_the_output_dtype():
    call, _ = quantized(ROWS["plain"], "cpu")
    with torch.autocast("cpu", torch.float16):
        out = attnfuse.attention(**call)
    assert out.dtype == torch.float16
    torch.testing.assert_close(out.bfloat16(), attnfuse.attention(**call), rtol=0, atol=2**-6)


@pytest.mark.parametrize("name", ["q", "descale"])
def test_gradients_are_refused(name):
    call, _ = quantized(ROWS["plain"], "cpu")
    (call["q"] if name == "q" else call["descale"][1]).requires_grad_()
    for function in (attnfuse.attention, attnfuse.explain):
        with pytest.raises(attnfuse.UnsupportedError, match=f"no gradients, but {name} requires"):
            function(**call)
    with torch.no_grad():
        assert attnfuse.attention(**call).isfinite().all()
