"""torch.compile(backend="attnfuse") on a GPU, against the code that it rewrote."""

import pytest
import torch

from attnfuse_ops import kernels_in_profile
from packages.inductor.tests.harness import noise
from tests.conformance.check import assert_accurate, run
from tests.conformance.devices import DEVICE, needs_gpu, needs_gpu_or_rehearsal

pytestmark = needs_gpu_or_rehearsal

LENGTH, DIM = 600, 128


def causal(q, k, v, bias):
    hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * DIM**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def capped_and_grouped(q, k, v, bias):
    k, v = (x[:, :2].repeat_interleave(2, dim=1) for x in (k, v))
    scores = torch.tanh(q @ k.mT * DIM**-0.5 / 4) * 4
    return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()


def biased(q, k, v, bias):
    return (q @ k.mT * DIM**-0.5 + bias).softmax(-1) @ v


def check(function, compiled, dtype):
    """Returns the backends that ran in a warm call."""
    tensors = (*noise(2, 4, LENGTH, DIM, count=3), noise(1, 4, LENGTH, LENGTH))
    call = {n: x.to(DEVICE, dtype) for n, x in zip(("q", "k", "v", "bias"), tensors, strict=True)}
    trained = [*call] if function is biased else "qkv"
    plain = run(function, call, trained, dtype)
    expected = run(function, {name: x.double() for name, x in call.items()}, trained, dtype)
    for _ in range(3):  # With CUDA graphs, these warm up, record and replay.
        torch.compiler.cudagraph_mark_step_begin()
        with torch.profiler.profile() as profile:
            actual = run(compiled, call, trained, dtype)
        for name in expected:
            assert_accurate(name, actual[name], plain[name], expected[name], dtype)
    return {backend for backend, _ in kernels_in_profile(profile)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("function", [causal, capped_and_grouped, biased])
def test_training(function, dtype):
    torch.compiler.reset()
    backends = check(function, torch.compile(function, backend="attnfuse", fullgraph=True), dtype)
    assert backends and "reference" not in backends


@needs_gpu
@pytest.mark.parametrize("function", [causal, capped_and_grouped])
def test_cuda_graphs(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="attnfuse", mode="reduce-overhead", fullgraph=True)
    assert not check(function, compiled, torch.bfloat16), "a replay runs none of our Python"
