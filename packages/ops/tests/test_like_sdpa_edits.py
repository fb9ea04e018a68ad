"""What torch's SDPA lets a caller do with its tensors, activation and the drop-in do too."""

import contextlib
import io

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torchs

import attnfuse_ops
from packages.ops.tests.activated import qkv, results, second_derivatives, served_by

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

TINY = 1e-12  # takes dropout's path, and drops nothing


def activated(*args, **kwargs):
    with attnfuse_ops.activate():
        return torchs(*args, **kwargs)


def trained(program, attend):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 5, 8, requires_grad=True)
    return results(lambda x: program(attend, x * 1), x)


def mask_from_inference_mode(attend, x, **options):
    with torch.inference_mode():
        mask = torch.randn(5, 5)
        mask = mask if options else mask > -0.5
    return attend(x, x, x, mask, **options)


def edited_mask(attend, x, **options):
    mask = torch.randn(5, 5) if options else torch.randn(5, 5) > -0.5
    out = attend(x, x, x, mask, **options)
    mask.zero_()
    return out


def residual(attend, x):
    x += attend(x, x.cos().detach(), x.sin().detach(), dropout_p=TINY)
    return x


def added_to_after_no_grad(attend, x, shape=(1, 2, 3, 5, 8)):
    with torch.no_grad():
        out = attend(*[x.view(shape)] * 3)
    out += x.view(shape)
    return out


PROGRAMS = {
    "bool mask from inference mode": mask_from_inference_mode,
    "float mask from inference mode": lambda *x: mask_from_inference_mode(*x, dropout_p=TINY),
    "edited bool mask": edited_mask,
    "edited float mask": lambda *x: edited_mask(*x, dropout_p=TINY),
    "residual": residual,
    "five axes after no_grad": added_to_after_no_grad,
    "two axes after no_grad": lambda *x: added_to_after_no_grad(*x, shape=(30, 8)),
    "four axes after no_grad": lambda *x: added_to_after_no_grad(*x, shape=(2, 3, 5, 8)),
    "edited output": lambda attend, x: attend(x, x, x, dropout_p=TINY).relu_(),
    "output detached in place": lambda attend, x: x + attend(x[None], x, x).detach_(),
}


@pytest.mark.parametrize("attend", [activated, attnfuse_ops.scaled_dot_product_attention])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_trains_as_on_torch(name, attend):
    expected = trained(PROGRAMS[name], torchs)
    with served_by("cpu"):
        torch.testing.assert_close(trained(PROGRAMS[name], attend), expected)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
def test_no_backend_returns_a_view(backend):
    inputs = qkv(2, 3, dtype=torch.float32 if backend == "cpu" else torch.float64)
    with torch.no_grad():
        outputs = attnfuse_ops.attention(*inputs, backend=backend, return_lse=True)
        outputs += (attnfuse_ops.scaled_dot_product_attention(*inputs),)
    weight = torch.ones((), requires_grad=True)
    for out in outputs:
        assert torch.autograd.grad(out.add_(weight).sum(), weight)[0] == out.numel()


@pytest.mark.parametrize("attend", [activated, attnfuse_ops.scaled_dot_product_attention])
def test_an_edit_of_what_backward_needs_still_raises(attend):
    out = attend(*qkv(2, 3)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_copy_of_an_expanded_mask_is_no_larger_than_it(dtype):
    x, saved = torch.randn(1, 1, 500, 4, requires_grad=True), []
    mask = torch.ones(500, dtype=dtype).expand(1, 1, 500, 500)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        activated(x, x, x, mask, dropout_p=0.1)
    assert max(y.untyped_storage().nbytes() for y in saved) == x.nbytes


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
def test_the_drop_in_has_second_derivatives_with_dropout_in_float64():
    def attend(*inputs):
        torch.manual_seed(0)
        return attnfuse_ops.scaled_dot_product_attention(*inputs, dropout_p=0.3)

    assert torch.autograd.gradgradcheck(attend, qkv(1, 2, dtype=torch.float64), fast_mode=True)


def test_a_second_derivative_of_torchs_kernel_sees_the_mask_as_it_was():
    def attend(*inputs):
        out = activated(*inputs, edited := mask.clone())
        edited.fill_(True)
        (first,) = torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)
        return first

    inputs, mask = qkv(2, 3, dtype=torch.float64), torch.randn(5, 7) > -0.5
    with attnfuse_ops.activate():
        expected = second_derivatives(*inputs, attn_mask=mask)[0]
    torch.testing.assert_close(attend(*inputs), expected)


TRACED = {
    "drop-in": lambda q, k, v, mask: attnfuse_ops.scaled_dot_product_attention(q, k, v, mask),
    "activated": torchs,
    "attention": lambda q, k, v, mask: attnfuse_ops.attention(q, k, v, mask=mask),
}


@pytest.mark.parametrize(
    ("way", "outer"),
    [(way, (2, 3)) for way in TRACED]
    + [(way, outer) for way in ("drop-in", "activated") for outer in [(3,), (2, 2, 3)]],
)
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_jit_trace_serves_other_sizes_and_trains(way, outer):
    def inputs(outer, length):
        tensors = (torch.randn(*outer, length, 8, requires_grad=True) for _ in "qkv")
        return *tensors, torch.randn(length, length) > -1

    call = inputs([n + 1 for n in outer], 9)
    expected, stored = results(torchs, *call), io.BytesIO()
    with attnfuse_ops.activate() if way == "activated" else contextlib.nullcontext():
        with torch.no_grad():
            torch.jit.save(torch.jit.trace(lambda *x: TRACED[way](*x), inputs(outer, 5)), stored)
        traced = torch.jit.load(io.BytesIO(stored.getvalue()))
        with served_by("cpu"):
            for _ in range(3):  # TorchScript optimizes a graph after its first runs.
                torch.testing.assert_close(results(traced, *call), expected)


def test_a_jit_trace_of_dropout_draws_afresh():
    def attend(x):
        return attnfuse_ops.scaled_dot_product_attention(x, x, x, None, 0.5, True, scale=0.3)

    def attention(x):
        return attnfuse_ops.attention(x, x, x, dropout=0.5)

    x = torch.randn(2, 3, 5, 8)
    for function in (attend, attention):
        traced = torch.jit.trace(function, x, check_trace=False)
        for seed in range(4):
            torch.manual_seed(seed)
            actual = traced(x)
            torch.manual_seed(seed)
            assert torch.equal(actual, function(x))
