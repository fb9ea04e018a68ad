import functools

import pytest
import torch

import attnfuse_core
from attnfuse_ops.runtime import plans
from attnfuse_sdpa import backend, choice, kernels
from tests.conformance.check import DIFFERENTIABLE, attention, check, over_the_table, run
from tests.conformance.table import TABLE, arguments

# torch's float32 backward rebuilds probabilities from a rounded lse, and each row's total from a
# rounded output. Here that leaves it up to a quarter outside the accuracy rule, by the CPU.
TORCH_IS_OFF = ("one_token", "scale", "large_logits")


def trained(row, call):
    return [name for name in DIFFERENTIABLE if name in call.keys() - row.frozen]


@over_the_table
def test_sdpa(row, dtype, training, request):
    if training and dtype == torch.float32 and row in map(TABLE.get, TORCH_IS_OFF):
        request.applymarker(pytest.mark.xfail(reason="torch's own rounding", raises=AssertionError))
    check(row, dtype, training, "sdpa")


@pytest.mark.parametrize("row", [TABLE[name] for name in TORCH_IS_OFF], ids=TORCH_IS_OFF)
def test_where_torch_is_off_we_add_no_error(row):
    def torchs(q, k, v, layout, causal=False, scale=None):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=causal, scale=scale)

    call = arguments(row, torch.float32)
    ours = functools.partial(attention, backend="sdpa")
    results = [run(function, call, "qkv", torch.float32) for function in (ours, torchs)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Portable(kernels.Public):
    """The kernel for other devices, with the demands of a GPU's, in a dtype that shows any slip."""

    dtypes = (torch.float64,)
    features = (kernels.Feature.BIAS_GRADIENT,)
    alignment = 8
    groups_heads = False


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
@pytest.mark.parametrize("kernel", [kernels.CPU_FLASH, Portable()], ids=["cpu_flash", "portable"])
def test_sdpa_is_the_reference_in_float64(row, kernel, monkeypatch, request):
    for module in (backend, choice):
        monkeypatch.setattr(module, "kernel_for", lambda problem: kernel)
    plans.forget()
    request.addfinalizer(plans.forget)

    call = arguments(row, torch.float64)
    names = trained(row, call)
    if kernel is kernels.CPU_FLASH:
        names = [name for name in names if "bias" not in name]
    if call.get("return_lse"):
        names = []

    def results(name):
        return run(functools.partial(attention, backend=name), call, names, torch.float64)

    try:
        actual = results("sdpa")
    except attnfuse_core.UnsupportedError as refusal:
        pytest.skip(str(refusal).splitlines()[-1].strip())
    torch.testing.assert_close(actual, results("reference"), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("backend", ["sdpa", "cpu"])
def test_a_huge_positive_bias_swallows_scores_too(backend):
    call = arguments(TABLE["plain"], torch.float32)
    call["bias"] = torch.zeros(70).index_fill(0, torch.tensor([3, 9, 50]), 1e31)
    runs = (functools.partial(attention, backend=name) for name in (backend, "reference"))
    torch.testing.assert_close(*(run(each, call, "qkv", torch.float32) for each in runs))
