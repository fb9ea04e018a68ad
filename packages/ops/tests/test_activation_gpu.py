"""Activation on a GPU, where a call that torch fuses stays on the kernel that torch picks."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnfuse_ops
from packages.ops.tests.activated import results, second_derivatives, served_by
from packages.ops.tests.programs import Program, check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

KERNELS = [
    None,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]


def qkv(*outer, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(*outer, 64, 32, device="cuda", dtype=dtype).requires_grad_() for _ in "qkv"]


def only(kernel):
    return contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_call_that_torch_fuses_gives_its_very_bits(kernel, dropout):
    def run():
        with only(kernel):
            return results(sdpa, *qkv(2, 4), dropout_p=dropout)

    expected = run()
    with attnfuse_ops.activate(), served_by("torch"):
        actual = run()
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_so_does_one_of_three_axes_where_torch_fuses_those():
    inputs = qkv(4)
    with torch.profiler.profile() as profile:
        expected = sdpa(*inputs)
    is_fused = not any("attention_math" in event.name for event in profile.events())
    with attnfuse_ops.activate():
        actual = sdpa(*inputs)
    assert torch.equal(actual, expected) or not is_fused
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_masked", [False, True])
def test_it_has_second_derivatives(dtype, is_masked):
    options = {"attn_mask": torch.ones(64, 64, device="cuda").tril().bool()} if is_masked else {}
    inputs = qkv(2, 4, dtype=dtype)
    with sdpa_kernel(SDPBackend.MATH):
        exact = second_derivatives(*(x.double() for x in inputs), **options)
    with attnfuse_ops.activate():
        actual = second_derivatives(*inputs, **options)
    for a, e in zip(actual, exact, strict=True):
        assert (a - e).norm() < (1e-3 if dtype == torch.float32 else 0.05) * e.norm()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outer", [(2, 4), (2, 2, 2)], ids=["fused", "five axes"])
@pytest.mark.parametrize("kernel", [None, SDPBackend.MATH], ids=str)
def test_a_recomputation_goes_the_way_of_its_forward(kernel, outer, reentrant):
    def gradients(attend):
        inputs = qkv(*outer, dtype=torch.float32)
        with attnfuse_ops.activate(), only(kernel):
            out = attend(*inputs, None, 0.3)
        out.square().sum().backward()
        return [x.grad for x in inputs]

    again = gradients(lambda *x: checkpoint(sdpa, *x, use_reentrant=reentrant))
    torch.testing.assert_close(again, gradients(sdpa), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("tracer", "count"), [(None, 300), ("jit", 30), ("compile", 10)])
def test_programs(tracer, count):
    failures, checked = [], 0
    for seed in range(count):
        try:
            checked += check(Program.of(seed, [tracer]), "cuda")
        except Exception as error:  # One run on a GPU should show them all.
            failures.append(f"seed {seed}: {error!r:.900}")
    assert not failures, "\n".join(failures)
    assert checked >= count // 8
