"""Runs one row of the table on one backend, and holds it to the accuracy rule."""

import contextlib
import functools

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_core import Problem
from attnfuse_core.dropout import keep_mask
from attnfuse_ops import attention_forward, draw_seed
from attnfuse_ops.runtime.first_use import FAILED
from tests.conformance.plain import plain_attention
from tests.conformance.table import TABLE, arguments

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DIFFERENTIABLE = ("q", "k", "v", "bias", "late_bias", "alibi", "sinks")
ULPS = 3
# The gradient of sinks or slopes is a number or two, so the largest error in one is mostly luck.
# Rows that have them are differentiated for this many incoming gradients.
DRAWS = 16


def over_the_table(test):
    """Parametrises a test by `row`, `dtype` and `training`."""
    test = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])(test)
    test = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)(test)
    return pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)(test)


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check(row, dtype, training, backend, device="cpu", draws=DRAWS):
    """Passes, fails, or skips with the backend's reasons for refusing the row."""
    call = arguments(row, dtype, device)
    trained = [name for name in DIFFERENTIABLE if training and name in call.keys() - row.frozen]
    try:
        actual = run(functools.partial(attention, backend=backend), call, trained, dtype, draws)
    except attnfuse_core.UnsupportedError as refusal:
        assert f"{backend} refuses: " in str(refusal)
        assert FAILED not in str(refusal)
        pytest.skip(str(refusal).splitlines()[-1].strip())

    expected, plain = _yardsticks(row, dtype, device, tuple(trained), draws)
    for name in expected:
        assert (actual[name].shape, actual[name].dtype) == (plain[name].shape, plain[name].dtype)
        assert_accurate(name, actual[name], plain[name], expected[name], dtype)


@functools.lru_cache(maxsize=1)  # A backend's builds run a row one after another.
def _yardsticks(row, dtype, device, trained, draws):
    """The reference's results in float64, and plain torch's in the row's own dtype."""
    call = arguments(row, dtype, device)
    call.pop("backward", None)
    exact = {name: x.double() if name in DIFFERENTIABLE else x for name, x in call.items()}
    expected = run(functools.partial(attention, backend="reference"), exact, trained, dtype, draws)
    return expected, run(functools.partial(plain_row, row), call, trained, dtype, draws)


def attention(q, k, v, *, late_bias=None, **call):
    """`attnfuse.attention`, or the op itself for a row with a second bias."""
    if late_bias is None:
        return attnfuse_ops.attention(q, k, v, **call)
    biases = [call.pop("bias"), late_bias] if "bias" in call else [late_bias]
    return attention_forward(q, k, v, biases, **call)[0]


def plain_row(row, **call):
    keep = None
    if "dropout" in call:
        q = call["q"]
        lengths = map(max, row.rooms) if row.rooms else row.lengths
        shape = Problem(q.device, q.dtype, row.batch, *row.heads, *lengths, *row.dims, scale=1.0)
        keep = keep_mask(shape._replace(dropout=call["dropout"]), draw_seed(q.device))
    out, lse = plain_attention(**call, keep=keep)
    return (out, lse) if call.get("return_lse") else out


def run(attention, call, trained, dtype, draws=1):
    """The outputs and the gradients, by name."""
    leaves = {name: call[name].detach().requires_grad_() for name in trained}
    if "dropout" in call:  # Seeding every kind of device takes longer than a small call.
        torch.manual_seed(1)
    outputs = attention(**{**call, **leaves})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = dict(zip(("out", "lse"), (x.detach() for x in outputs), strict=False))
    if not trained:
        return results

    draws = draws if {"sinks", "alibi"} & leaves.keys() else 1
    generator = torch.Generator().manual_seed(2)
    samples = [
        _gradients(outputs, [*leaves.values()], generator, dtype, draws > 1) for _ in range(draws)
    ]
    gradients = map(torch.stack, zip(*samples, strict=True))
    return results | {f"the gradient of {x}": g for x, g in zip(leaves, gradients, strict=True)}


def _gradients(outputs, leaves, generator, dtype, retain_graph):
    if not outputs[0].requires_grad and not outputs[0].numel():
        return [torch.zeros_like(x) for x in leaves]
    upstream = []
    for x in outputs:
        # Rounded to `dtype`, so that all three runs get the same values; and not contiguous.
        noise = torch.randn(x.shape[::-1], generator=generator).to(dtype).to(x)
        upstream.append(noise.permute(*reversed(range(x.dim()))))
    return torch.autograd.grad(outputs, leaves, upstream, retain_graph=retain_graph)


def assert_accurate(name, actual, plain, expected, dtype):
    finite = expected.isfinite()
    assert not expected.isnan().any(), f"the reference has NaN in {name}"
    assert torch.equal(actual[~finite].double(), expected[~finite]), f"{name} misses an infinity"
    if not finite.any():
        return
    actual, plain, expected = (x[finite].double() for x in (actual, plain, expected))
    # A result that is exactly zero has no last place, but the terms that cancel in it are near 1.
    size = expected.abs().max().item()
    size = size if size > 1e-9 else 1.0
    allowed = 2 * (plain - expected).abs().max().item() + ULPS * torch.finfo(dtype).eps * size
    error = (actual - expected).abs().max().item()
    assert error <= allowed < torch.inf, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"
