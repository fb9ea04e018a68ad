"""Forward mode and second derivatives, over the table."""

import pytest
import torch

import attnfuse_cpu
from attnfuse_ops.calls import functional
from attnfuse_ops.library import blocks
from tests.conformance.check import DIFFERENTIABLE, DTYPES, attention
from tests.conformance.derivatives import check_derivative, forward_mode, outputs_of, second
from tests.conformance.table import TABLE, arguments

# Pages have no gradients.
TRAINABLE = [name for name, row in TABLE.items() if not row.page_size]
CUT_EVERY_WAY = ("dropout_window", "packed_bias", "paged_packed", "sparse_per_head", "score_mod")
OVER_DTYPES = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that the table's rows are cut along every axis, and unevenly."""
    monkeypatch.setattr(blocks, "_CPU_SCORES", 6000)
    monkeypatch.setattr(blocks, "_LEAST_QUERIES", 37)


@pytest.mark.sweep(at_least=250)
@pytest.mark.parametrize(("build", "runs_here"), attnfuse_cpu.instruction_sets().items())
@OVER_DTYPES
@pytest.mark.parametrize("name", TABLE)
def test_fused_forward_mode(name, dtype, build, runs_here, monkeypatch):
    if not runs_here:
        pytest.skip(f"this CPU lacks {build}")
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    if "score_mod" not in TABLE[name].options:
        monkeypatch.delattr(blocks, "_runs")  # The general rule must not be needed.
    check_derivative(forward_mode, TABLE[name], dtype, "cpu")


@pytest.mark.sweep(each=[], at_least=20, always=lambda name: name in CUT_EVERY_WAY)
@pytest.mark.parametrize("name", TABLE)
def test_the_rule_is_exact_in_small_blocks(name, small_blocks):
    for derivative in (forward_mode, second) if name in TRAINABLE else (forward_mode,):
        check_derivative(derivative, TABLE[name], torch.float64, "reference")


@pytest.mark.sweep(each=["dtype"], at_least=30)
@OVER_DTYPES
@pytest.mark.parametrize("name", TRAINABLE)
def test_the_rule_in_lower_precisions(name, dtype):
    check_derivative(second, TABLE[name], dtype, "cpu")
    check_derivative(forward_mode, TABLE[name], dtype, "reference")


@pytest.mark.sweep(each=[], at_least=5, always=lambda name: name in ("sinks_alone", "no_keys"))
@pytest.mark.parametrize("name", TABLE)
def test_gradcheck(name, monkeypatch):
    monkeypatch.setattr(functional, "draw_seed", lambda device: torch.tensor(5))
    call = arguments(TABLE[name], torch.float64)
    names = [x for x in DIFFERENTIABLE if x in call]
    # A difference of NaN in the padding, or of a number that swallows the step, says nothing.
    inputs = [call[x].double().nan_to_num(0, 0, -torch.inf).contiguous() for x in names]
    inputs = [x.where((x > -1e30) | x.isneginf(), -50).requires_grad_() for x in inputs]

    def attend(*inputs):
        given = call | dict(zip(names, inputs, strict=True)) | {"backend": "reference"}
        return tuple(x.where(x != -torch.inf, 0) for x in outputs_of(attention, given))

    if name not in TRAINABLE:

        def without_gradients(*inputs):
            with torch.no_grad():
                return attend(*inputs)

        only_forward = {"check_backward_ad": False, "check_undefined_grad": False}
        assert torch.autograd.gradcheck(
            without_gradients, inputs, fast_mode=True, check_forward_ad=True, **only_forward
        )
        return
    batched = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        attend, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert torch.autograd.gradgradcheck(attend, inputs, check_fwd_over_rev=True, **batched)
