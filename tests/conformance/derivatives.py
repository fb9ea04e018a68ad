"""Forward-mode and second derivatives of a row of the table, held to the accuracy rule."""

import functools

import torch
from torch.autograd import forward_ad

from tests.conformance.check import DIFFERENTIABLE, assert_accurate, attention, plain_row
from tests.conformance.table import arguments


def noise_like(tensors, dtype, seed):
    """Rounded to `dtype`, so that runs in any precision get the same values; and not contiguous."""
    generator = torch.Generator().manual_seed(seed)
    noise = [torch.randn(x.shape[::-1], generator=generator).to(dtype).to(x) for x in tensors]
    return [x.permute(*reversed(range(x.dim()))) for x in noise]


def outputs_of(attend, call):
    if "dropout" in call:
        torch.manual_seed(1)
    outputs = attend(**call)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def forward_mode(attend, call, names, dtype, draw=0):
    """The outputs and their tangents."""
    tangents = noise_like([call[name] for name in names], dtype, 3 + draw)
    with forward_ad.dual_level():
        # torch would lay a tangent out like its tensor, which it can't if that is expanded.
        inputs = [x.clone() if 0 in x.stride() else x for x in map(call.get, names)]
        duals = dict(zip(names, map(forward_ad.make_dual, inputs, tangents), strict=True))
        pairs = [forward_ad.unpack_dual(x) for x in outputs_of(attend, call | duals)]
    results = {}
    for name, (x, tangent) in zip(("out", "lse"), pairs, strict=False):
        results[name] = x
        results[f"the tangent of {name}"] = torch.zeros_like(x) if tangent is None else tangent
    return results


def second(attend, call, names, dtype, draw=0):
    """The gradients of the gradients' product with noise, by the inputs and by the weights."""
    leaves = {name: call[name].detach().requires_grad_() for name in names}
    outputs = outputs_of(attend, call | leaves)
    weights = [x.requires_grad_() for x in noise_like(outputs, dtype, 100 + draw)]
    inputs = leaves | dict(zip(("grad_out", "grad_lse"), weights, strict=False))
    first = _gradients(outputs, [*leaves.values()], weights, create_graph=True)
    found = _gradients(first, [*inputs.values()], noise_like(first, dtype, 200 + draw))
    return {f"the second derivative by {x}": y for x, y in zip(inputs, found, strict=True)}


def _gradients(outputs, inputs, weights, **options):
    """Plain code has no graph where a call is empty."""
    pairs = [(x, w) for x, w in zip(outputs, weights, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    outputs, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True, **options)


def check_derivative(derivative, row, dtype, backend, device="cpu"):
    """Against plain torch code on autograd, which in float64 is taken as the truth."""
    call = arguments(row, dtype, device)
    names = [name for name in DIFFERENTIABLE if name in call.keys() - row.frozen]
    # The derivative by sinks or slopes is a number or two, so the error in one is mostly luck.
    draws = 8 if derivative is second and {"sinks", "alibi"} & set(names) else 1

    def run(attend, call):
        each = [derivative(attend, call, names, dtype, draw) for draw in range(draws)]
        return {name: torch.stack([x[name] for x in each]) for name in each[0]}

    exact = {name: x.double() if name in DIFFERENTIABLE else x for name, x in call.items()}
    expected = run(functools.partial(plain_row, row), exact)
    ours = functools.partial(attention, backend=backend)
    if dtype == torch.float64:
        torch.testing.assert_close(run(ours, exact), expected, rtol=1e-9, atol=1e-9)
        return
    actual = run(ours, call)
    plain = run(functools.partial(plain_row, row), call)
    for name in expected:
        assert (actual[name].shape, actual[name].dtype) == (plain[name].shape, plain[name].dtype)
        assert_accurate(name, actual[name], plain[name], expected[name], dtype)
