"""What the conformance table does not show: who gets a call, and the paths for other devices."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import attnfuse_core
import attnfuse_ops
import attnfuse_reference
import attnfuse_sdpa as sdpa
from attnfuse_core import Gpu, Options, Outputs, Problem, ScoreTerm, Tensors, refusals_of
from attnfuse_ops import explain_problem
from attnfuse_ops.runtime import backends
from attnfuse_sdpa import backend, dropout, kernels

BIAS = ScoreTerm((1, 1, 512, 512), torch.bfloat16)
MASK = ScoreTerm((1, 1, 512, 512), torch.bool)
TRAINING = ("q", "k", "v")


def problem(device="cpu", arch=None, **changes):
    gpu = arch and Gpu(arch, None, present=False)
    plain = Problem(torch.device(device), torch.bfloat16, 1, 8, 2, 512, 512, 64, 64, 0.125, gpu=gpu)
    return plain._replace(**changes)


def qkv(length=40, dim=16, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(2, 2, length, dim, dtype=dtype, requires_grad=True) for _ in "qkv"]


@pytest.mark.parametrize(
    ("changes", "takes"),
    [
        ({}, False),
        ({"backend": "sdpa"}, True),
        ({"backend": "sdpa,reference"}, True),
        ({"backend": "cpu,sdpa"}, False),
        ({"backend": "-cpu"}, True),
        ({"dtype": torch.float64}, True),
        ({"head_dim": 1024}, True),
    ],
)
def test_on_a_cpu_it_takes_only_what_ours_does_not(changes, takes):
    changes = {"dtype": torch.float16} | changes
    assert explain_problem(problem(**changes)).backend == ("sdpa" if takes else "cpu")


@pytest.mark.parametrize(
    ("changes", "takes"),
    [
        ({}, True),
        ({"right": 0, "gradients": TRAINING}, True),
        ({"right": 0, "q_len": 1, "return_lse": True}, True),
        ({"kv_heads": 8, "dtype": torch.float32}, True),
        ({"kv_heads": 8, "mask": MASK}, True),
        ({"kv_heads": 8, "biases": (BIAS,), "gradients": ("bias0",)}, True),
        ({"kv_heads": 8, "biases": (BIAS,), "mask": MASK}, False),
        ({"kv_heads": 8, "mask": MASK, "right": 0}, False),
        ({"mask": MASK}, False),  # That kernel would need k and v repeated.
        ({"left": 100, "right": 0}, False),
        ({"has_kv_lens": True}, False),
        ({"head_dim": 36, "v_head_dim": 36}, False),
        ({"head_dim": 192, "v_head_dim": 128}, False),
        ({"scale": -1.0}, False),
        ({"dropout": 0.1}, False),
        ({"softcap": 30.0}, False),
    ],
)
def test_on_a_gpu_it_goes_ahead_of_triton_for_what_torch_fuses_as_it_is(changes, takes):
    asked = problem("cuda", 90, backend="-cudnn", **changes)
    assert explain_problem(asked).backend == ("sdpa" if takes else "triton")


def test_it_takes_the_cpu_when_ours_is_not_installed(monkeypatch):
    backends.backend_names()
    monkeypatch.delitem(backends._BACKENDS, "cpu")
    assert explain_problem(problem(dtype=torch.float32)).backend == "sdpa"


@pytest.mark.parametrize(
    ("asked", "kernel"),
    [
        (problem("cuda", 80, right=0, gradients=TRAINING), "flash"),
        (problem("cuda", 80, right=0, dropout=0.1), "efficient, on doubled keys"),
        (problem("cuda", 80, right=0, q_len=7), "flash"),
        (problem("cuda", 80, right=0, q_len=7, align="top_left"), "efficient"),
        (problem("cuda", 80, right=0, kv_len=7), "efficient"),
        (problem("cuda", 80, dtype=torch.float32), "efficient"),
        (problem("cuda", 75, dtype=torch.float16), "efficient"),
        (problem("cuda", 86, head_dim=256, gradients=TRAINING), "efficient"),
        (problem("cuda", 90, mask=MASK), "efficient"),
        (problem("cuda", 90, biases=(BIAS,), gradients=("bias0",)), "efficient"),
        (problem("mps", mask=MASK, right=0, gradients=TRAINING), "torch's choice"),
        (problem("xpu", biases=(BIAS,)), "torch's choice"),
    ],
)
def test_common_sdpa_calls_have_a_kernel(asked, kernel):
    assert (refusals_of(sdpa, asked), sdpa.kernel_name(asked)) == ([], kernel)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (problem("cuda", 75), "no fused kernel on this GPU"),
        (problem("cuda", 90, dtype=torch.float64), "does not support torch.float64"),
        (problem("cuda", 90, biases=(BIAS._replace(dtype=torch.float32),)), "would round"),
        (problem("mps", return_lse=True), "returning lse"),
        (problem(biases=(BIAS,), gradients=("bias0",), backend="sdpa"), "gradient of a bias"),
    ],
)
def test_refusals(asked, reason):
    assert reason in "; ".join(refusals_of(sdpa, asked))


def test_training_runs_each_fused_kernel_once():
    inputs = qkv()
    with torch.profiler.profile() as profile:
        attnfuse_ops.attention(*inputs, window=(9, 0), backend="sdpa").sum().backward()
    ran = [event.name for event in profile.events() if "scaled_dot_product" in event.name]
    kernel = "aten::_scaled_dot_product_flash_attention_for_cpu"
    assert ran == [kernel, f"{kernel}_backward"]


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e30, -1e9])
@pytest.mark.parametrize("keys", [1, 40], ids=["per_query", "per_key"])
def test_a_row_that_its_bias_swamps_averages_v(fill, keys):
    """torch's own backward makes such a row's gradients as many times too large as it has keys."""
    bias = torch.zeros(40, keys)
    bias[[0, 17]] = fill

    def results(name):
        inputs = qkv()
        out = attnfuse_ops.attention(*inputs, bias=bias, causal=keys > 1, backend=name)
        return out, torch.autograd.grad(out.sum(), inputs)

    torch.testing.assert_close(results("sdpa"), results("reference"))


def test_a_kernel_gets_a_contiguous_lse(monkeypatch):
    """A ring of ranks hands backward some rows of a longer one."""
    tensors = Tensors(*(x.detach() for x in qkv()))
    asked = Problem.of(tensors, Options(gradients="q"))
    out, lse = sdpa.forward(asked, tensors)
    spy = mock.Mock(wraps=kernels.CPU_FLASH.backward)
    monkeypatch.setattr(kernels.CPU_FLASH, "backward", spy)
    sdpa.backward(asked, tensors, Outputs(out, lse.repeat(1, 1, 2)[..., 40:]), out, None)
    assert spy.call_args.args[1].lse.is_contiguous()


@pytest.mark.parametrize("kernel", [kernels.CPU_FLASH, kernels.PUBLIC], ids=["flash", "public"])
def test_dropout_in_parts_is_the_references_and_never_touches_the_generator(kernel, monkeypatch):
    monkeypatch.setattr(backend, "kernel_for", lambda problem: kernel)
    monkeypatch.setattr(dropout, "_SCORES_AT_ONCE", 4 * 40 * 7)
    for name in ("set_rng_state", "manual_seed"):
        monkeypatch.setattr(torch.random, name, mock.Mock(side_effect=AssertionError))
    q, k, v, grad_out = torch.randn(4, 2, 2, 40, 16, dtype=torch.float64)
    biases = [torch.randn(shape, dtype=torch.float64) for shape in ((40, 40), (2, 1, 1, 40))]
    tensors = Tensors(q, k, v, biases, seed=torch.tensor(7))
    trained = "q,k,v,bias0,bias1" if kernel is kernels.PUBLIC else "q,k,v"
    options = Options(causal=True, dropout=0.3, gradients=trained, backend="sdpa")
    asked, state = Problem.of(tensors, options), torch.get_rng_state()

    def results(module):
        outputs = module.forward(asked, tensors)
        return outputs.out, module.backward(asked, tensors, outputs, grad_out, None)

    torch.testing.assert_close(results(sdpa), results(attnfuse_reference))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_that_nobody_asked_of_it_warns_that_it_is_slow():
    with pytest.warns(attnfuse_core.FallbackWarning, match="no fused dropout"):
        attnfuse_ops.attention(*qkv(dtype=torch.float64), dropout=0.1)


@pytest.mark.parametrize(
    ("kernel", "rate"),
    [(kernels.FLASH, 0.0), (kernels.EFFICIENT, 0.0), (kernels.EFFICIENT, 0.1)],
    ids=["flash", "efficient", "dropout"],
)
def test_gpu_kernels_are_called_as_their_schemas_ask(kernel, rate, monkeypatch):
    """On fake tensors, which run no kernel, and which raise if anything waits for their values."""
    monkeypatch.setattr(backend, "kernel_for", lambda problem: kernel)
    with FakeTensorMode():

        def empty(*shape):
            return torch.empty(shape, dtype=torch.bfloat16, device="meta")

        biases = [empty(4, 1, 45), empty(33, 45)] if kernel is kernels.EFFICIENT else []
        tensors = Tensors(empty(2, 33, 4, 37), empty(2, 45, 2, 37), empty(2, 45, 2, 21), biases)
        tensors, inputs = tensors._replace(seed=empty().long()), tensors.differentiable()
        options = Options("bshd", causal=True, dropout=rate, gradients=",".join(inputs))
        asked = Problem.of(tensors, options._replace(backend="sdpa"))
        outputs = sdpa.forward(asked, tensors)
        gradients = sdpa.backward(asked, tensors, outputs, outputs.out, None)
    assert (outputs.out.shape, outputs.lse.shape) == ((2, 33, 4, 21), (2, 4, 33))
    for name, x in inputs.items():
        assert (gradients[name].shape, gradients[name].dtype) == (x.shape, x.dtype)
