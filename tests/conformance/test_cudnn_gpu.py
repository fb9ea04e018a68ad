"""The cuDNN backend on a GPU. `tools/gpu_check --rehearse` runs what it can of it on the model."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_cudnn import plans, spec
from tests.conformance import fp8_cases
from tests.conformance.cudnn_cases import (
    ROWS,
    VIEWS,
    check_dropout,
    check_row,
    check_views,
    over_the_rows,
)
from tests.conformance.cudnn_model import forget, modelled_gpu
from tests.conformance.devices import DEVICE, REHEARSAL, needs_gpu, needs_gpu_or_rehearsal
from tests.conformance.table import arguments

pytestmark = needs_gpu_or_rehearsal

# One with only cuDNN's kernels, and two with ours around them.
BUSY_ROWS = pytest.mark.parametrize("name", ["whole_tiles", "sbhd_lengths", "packed_causal"])


@pytest.fixture(autouse=True)
def fresh_gpu():
    with modelled_gpu() if REHEARSAL else contextlib.nullcontext():
        forget()
        yield
        # The table must not promise what cuDNN then turns down.
        assert not any(plans._verdicts.values())


def step(call, attention=attnfuse_ops.attention):
    qkv = {name: call[name].detach().requires_grad_() for name in "qkv"}
    out = attention(**call | qkv, backend="cudnn")
    return out.detach(), *torch.autograd.grad(out, list(qkv.values()), out.detach())


def assert_same(actual, expected):
    """Up to the order of atomic additions."""
    for got, want in zip(actual, expected, strict=True):
        allowed = 2 * torch.finfo(want.dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=allowed, check_device=False)


@over_the_rows
def test_exact_plans(row, dtype, training):
    check_row(row, dtype, training, DEVICE)


@pytest.mark.parametrize(
    "name", ["causal", "causal_more_keys", "window_both_sides", "sbhd", "sinks", "bias_finfo_min"]
)
def test_bucketed_plans(name, monkeypatch):
    monkeypatch.setattr(spec, "EXACT_LENGTHS", 0)
    check_row(ROWS[name], torch.bfloat16, True, DEVICE)


@pytest.mark.parametrize("length", [128, 77])
def test_dropout(length):
    check_dropout(length, DEVICE)


@pytest.mark.parametrize("row", fp8_cases.ROWS.values(), ids=fp8_cases.ROWS)
def test_fp8(row):
    fp8_cases.check_fp8(row, "cudnn", fp8_cases.FP8, DEVICE)


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    try:
        check_views(name, DEVICE)
    except attnfuse_core.UnsupportedError as refusal:
        pytest.skip(str(refusal))


@pytest.mark.parametrize("length", [192, 201])
def test_scores_far_below_zero(length):
    """Left to itself, cuDNN's backward lets a partial tile's spare keys overflow."""
    q, k, v = torch.randn(3, 1, 2, length, 64, device=DEVICE, dtype=torch.bfloat16) / 8
    q[..., 0], k[..., 0] = 8, -128
    assert all(x.isfinite().all() for x in step({"q": q, "k": k, "v": v}))


@BUSY_ROWS
def test_fullgraph_training(name):
    call = arguments(ROWS[name], torch.float16, DEVICE)
    torch.compiler.reset()
    assert_same(step(call, torch.compile(attnfuse_ops.attention, fullgraph=True)), step(call))


def test_deterministic_mode():
    call = dict(zip("qkv", torch.randn(3, 2, 4, 1024, 64).to(DEVICE, torch.float16), strict=True))
    torch.use_deterministic_algorithms(True)
    try:
        first, second = step(call), step(call)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@needs_gpu
@BUSY_ROWS
def test_nothing_waits_for_the_device(name):
    call = arguments(ROWS[name], torch.float16, DEVICE)
    step(call)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    step(call)
    assert not torch.cuda.current_stream().query()


@needs_gpu
@BUSY_ROWS
def test_cuda_graphs(name):
    """The plans are built during capture, and have left the cache before the replay."""
    call, graph = arguments(ROWS[name], torch.float16, DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(call)
    forget()
    call["v"].mul_(2)
    graph.replay()
    assert_same(captured, step(call))


@needs_gpu
@BUSY_ROWS
def test_side_streams(name):
    """Work that strayed to another stream would read v before it is ready."""
    call, stream = arguments(ROWS[name], torch.float16, DEVICE), torch.cuda.Stream()
    expected, late = step(call), torch.zeros_like(call["v"])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        actual = step(call | {"v": late.copy_(call["v"])})
    stream.synchronize()
    assert_same(actual, expected)


@needs_gpu
def test_threads():
    call = arguments(ROWS["packed_causal"], torch.float16, DEVICE)
    torch.cuda.synchronize()

    def on_its_own_stream(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = step(call)
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results in list(pool.map(on_its_own_stream, range(32))):
            assert_same(results, step(call))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    first, second = (arguments(ROWS["packed_causal"], torch.float16, f"cuda:{n}") for n in (0, 1))
    assert_same(step(second), step(first))
    assert torch.cuda.current_device() == 0
