"""Every derivative of torch's SDPA while attnfuse is active, against torch's unfused attention."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuse
from packages.ops.tests.activated import qkv, second_derivatives, served_by

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

INPUTS = {
    "fused": lambda dtype: qkv(2, 3, dtype=dtype),
    "one tensor thrice": lambda dtype: qkv(2, 3, dtype=dtype)[:1] * 3,
    "five axes": lambda dtype: qkv(2, 2, 3, dtype=dtype),
    "trained mask": lambda dtype: [
        *qkv(2, 3, dtype=dtype),
        torch.randn(5, 7, dtype=dtype, requires_grad=True),
    ],
}


def dual(*inputs):
    with forward_ad.dual_level():
        out = sdpa(*(forward_ad.make_dual(x.detach(), x.detach().cos()) for x in inputs))
        return [forward_ad.unpack_dual(out).tangent]


def jvp(*inputs):
    return torch.func.jvp(sdpa, inputs, tuple(x.cos() for x in inputs))


def hessian(q, *others):
    return [torch.func.hessian(lambda q: sdpa(q, *others).square().sum())(q)]


def per_sample_gradients(q, *others):
    gradient = torch.func.grad(lambda q: sdpa(q, *others).square().sum())
    return [torch.vmap(gradient)(torch.stack([q, -q]))]


@pytest.mark.filterwarnings("ignore::attnfuse.FallbackWarning")  # a mask trained in float64
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("derive", [second_derivatives, dual, jvp, hessian, per_sample_gradients])
def test_it_matches_torchs_math(derive, inputs, dtype):
    torch.manual_seed(0)
    given = INPUTS[inputs](dtype)
    with sdpa_kernel(SDPBackend.MATH):
        expected = derive(*given)
    with attnfuse.activate():
        actual = derive(*given)
    for a, e in zip(actual, expected, strict=True):
        assert (a - e).abs().max() < 100 * torch.finfo(dtype).eps * e.abs().max()


@pytest.mark.parametrize("derive", [second_derivatives, dual, jvp, hessian])
def test_they_run_on_our_kernel(derive):
    with attnfuse.activate(), served_by("cpu"):
        derive(*qkv(2, 3))


def test_gradcheck():
    attend = functools.partial(sdpa, is_causal=True)
    inputs = qkv(1, 2, dim=4, dtype=torch.float64)
    with attnfuse.activate():
        assert torch.autograd.gradcheck(attend, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(attend, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_second_derivatives_drop_what_forward_dropped():
    def by_hand(q, k, v):
        return (q @ k.mT / 8**0.5).softmax(-1) * kept / 0.7 @ v

    def penalty(attend):
        (first,) = torch.autograd.grad(attend(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (q, k, v))

    def dropping(*inputs):
        torch.manual_seed(1)
        return sdpa(*inputs, dropout_p=0.3)

    q, k, v = qkv(2, 3)
    with attnfuse.activate(), served_by("cpu"):
        kept = dropping(q, k, torch.eye(7).expand(2, 3, 7, 7)) != 0
        actual = penalty(dropping)
    torch.testing.assert_close(actual, penalty(by_hand), rtol=1e-4, atol=1e-4)
