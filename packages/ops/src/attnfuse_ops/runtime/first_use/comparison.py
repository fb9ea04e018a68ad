"""Runs a small case on a backend and on the reference, and says how the results differ."""

from collections.abc import Callable

import torch
from torch import Tensor

import attnfuse_reference as reference
from attnfuse_core import Problem, Tensors
from attnfuse_core.call import HALVES
from attnfuse_core.fp8 import FP8, dequantized
from attnfuse_ops.runtime.adapters import Candidate
from attnfuse_ops.runtime.first_use.small_case import Inputs

# This looks for faults, not for rounding, which stays under half of each of these.
_ALLOWED = {
    torch.float64: 2**-30,
    torch.float32: 2**-14,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
    FP8: 2**-3,
}
# The gradient of a bias, a slope or a sink may be a sum of many terms that nearly cancel.
_ALLOWED_IN_SUMS = 8


def mismatch(candidate: Candidate, case: Problem) -> str | None:
    """None if the backend is right."""
    inputs = Inputs(case)
    given = inputs.tensors()
    on_device = _each(given, lambda x: x.to(case.device))
    exact = _each(dequantized(given, torch.float64) if case.fp8 else given, _in_float64)
    exact_case = case._replace(
        device=torch.device("cpu"), gpu=None, dtype=torch.float64, fp8=False, dropout=0.0
    )

    outputs, expected = candidate.forward(case, on_device), reference.forward(exact_case, exact)
    if outputs.out.shape != expected.out.shape:
        return f"the output has shape {tuple(outputs.out.shape)}"
    out, kept = outputs.out.cpu(), torch.ones(())
    if case.dropout:  # Each backend may draw its own mask, which these values let us read.
        if fault := _wrong_rate(out, expected.out, case.dropout):
            return fault
        kept = (out != 0).double() / (1 - case.dropout)
    coarsest = case.kv_dtype if case.kv_dtype in HALVES else case.dtype
    allowed = _ALLOWED[FP8 if case.fp8 else coarsest]
    found = {"the output": _error(out, expected.out * kept) / allowed}
    if case.return_lse:
        found["lse"] = _error(outputs.lse, expected.lse, least_size=1, most_size=1) / allowed

    if case.training:
        grad_out = inputs.noise(*out.shape).to(case.dtype)
        grad_lse = inputs.noise(*expected.lse.shape) if case.return_lse else None
        ours = None if grad_lse is None else grad_lse.to(outputs.lse)
        actual = candidate.backward(case, on_device, outputs, grad_out.to(case.device), ours)
        right = reference.backward(exact_case, exact, expected, grad_out * kept, grad_lse)
        if case.dropout:  # The rest of v's gradient depends on weights that the output hides.
            actual["v"], right["v"] = actual["v"] * on_device.v, right["v"] * exact.v
        for name in case.gradients:
            if name in ("q", "k", "v"):
                error = _error(actual[name], right[name])
            else:
                error = _error(actual[name], right[name], least_size=1) / _ALLOWED_IN_SUMS
            found[f"the gradient of {name}"] = error / allowed
    return _worst(found)


def _worst(errors: dict[str, float]) -> str | None:
    """Takes each result's error, as a multiple of what is allowed."""
    for name, error in errors.items():
        if not error <= 1:
            return f"{name} is off by {error:.3g} times what rounding could explain"
    return None


def _error(
    actual: Tensor, expected: Tensor, least_size: float = 0, most_size: float = torch.inf
) -> float:
    """Relative to the result's size: the typical error, or half the largest if that is more."""
    if actual.shape != expected.shape:
        return torch.inf
    actual = actual.cpu().double()
    errors = (actual - expected).where(actual != expected, 0)  # Equal infinities are no error.
    sizes = expected.where(expected.isfinite(), 0)
    if sizes.abs().max() < 1e-9:  # It is zero because terms of about 1 cancel.
        least_size = 1
    typical = _rms(errors) / _rms(sizes).clamp(least_size, most_size)
    largest = errors.abs().max() / sizes.abs().max().clamp(least_size, most_size)
    return float(torch.maximum(typical, largest / 2))


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def _wrong_rate(out: Tensor, weights: Tensor, dropout: float) -> str | None:
    is_dropped = out[weights > 1e-4] == 0  # A smaller weight might be rounded to zero.
    count = len(is_dropped)
    # Six standard deviations, and a little for the counts at which those mean nothing.
    if abs(int(is_dropped.sum()) - dropout * count) <= 6 * (dropout * count) ** 0.5 + 2:
        return None
    return f"it drops {is_dropped.double().mean():.3f} of the weights instead of {dropout}"


def _each(tensors: Tensors, convert: Callable[[Tensor], Tensor]) -> Tensors:
    return Tensors.unflattened([x if x is None else convert(x) for x in tensors.flattened()])


def _in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x
