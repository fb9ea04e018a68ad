"""Huge offsets, huge logits, threads, forks and long runs."""

import gc
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import attnfuse_ops
from tests.conformance.check import check, on_threads, run
from tests.conformance.table import CAUSAL, TABLE, Row, arguments

MIB = 2**20


def spread(x, axis):
    """x with its ends 2**31 elements apart. The gaps take address space, but no memory."""
    strides = list(x.contiguous().stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + 1
    span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    return x.new_empty(span).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("q_len", [2, 70])
def test_offsets_past_32_bits(q_len, axis):
    row = Row(heads=(2, 2), lengths=(q_len, 110), dims=(16, 16), bias="bhqk", mask="bhqk")
    call = arguments(row, torch.bfloat16) | {"grad": torch.randn(2, 2, q_len, 16).bfloat16()}

    def results(grad, **call):
        leaves = [call[name].requires_grad_() for name in ("q", "k", "v", "bias")]
        out = attnfuse_ops.attention(**call, backend="cpu")
        return out, torch.autograd.grad(out, leaves, grad)

    far = {name: spread(x, axis) if torch.is_tensor(x) else x for name, x in call.items()}
    torch.testing.assert_close(results(**far), results(**call))


def test_pages_past_32_bits():
    call = arguments(TABLE["paged_decode"], torch.bfloat16)
    far = call | {name: spread(call[name], 0) for name in "kv"}
    assert torch.equal(attnfuse_ops.attention(**far), attnfuse_ops.attention(**call))


def test_keys_of_more_than_2_to_the_31_elements():
    """Each key overlaps the next, so they differ and still take little memory."""
    length, q = 2**25 + 77, torch.randn(1, 2, 3, 64).bfloat16()
    storage = torch.empty(length + 64, dtype=torch.bfloat16)
    storage[-400:].normal_()
    k = storage.as_strided((1, 1, length, 64), (0, 0, 1, 1))
    assert k.numel() > 2**31
    options = {"window": (200, 0), "alibi": torch.tensor([0.01, 0.1])}
    near = k[:, :, -300:]
    torch.testing.assert_close(
        attnfuse_ops.attention(q, k, k, **options),
        attnfuse_ops.attention(q, near, near, **options, backend="reference"),
        rtol=0,
        atol=2**-6,
    )


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_of_ten_thousand(sign, q_len, dtype, backend):
    """Each logit is 1e4 plus a small integer, exactly, so the 1e4 must cancel."""
    torch.manual_seed(0)
    q, k = (torch.randint(-1, 2, (1, 2, n, 8)).to(dtype) for n in (q_len, 200))
    q[..., 0], k[..., 0] = 0, 0
    call = {"q": q, "k": k, "v": torch.randn(1, 2, 200, 8).to(dtype), "scale": 1.0, **CAUSAL}
    exact = {name: x.double() if torch.is_tensor(x) else x for name, x in call.items()}
    expected = run(attnfuse_ops.attention, exact | {"backend": "reference"}, "v", dtype)
    q[..., 0], k[..., 0] = 100, 100 * sign
    actual = run(attnfuse_ops.attention, call | {"backend": backend}, "qkv", dtype)
    assert all(x.isfinite().all() for x in actual.values())
    for name, want in expected.items():
        # float32 holds a logit of 1e4 to 2**-10.
        allowed = max(2 * torch.finfo(dtype).eps, 2**-9) * want.abs().max().item()
        torch.testing.assert_close(actual[name].double(), want, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    "options", [{}, *({"softcap": x} for x in (1e-37, 1e30, 1e38, 3e38))], ids=str
)
def test_scattered_logits_of_ten_thousand(options):
    check(Row(gain=100.0, options=CAUSAL | options, sinks=True), torch.float32, False, "cpu")


def step(length):
    x = torch.randn(3, 1, 2, length, 16, generator=torch.Generator().manual_seed(length))
    q, k, v = x.requires_grad_()
    out = attnfuse_ops.attention(q, k, v, causal=True, softcap=5.0)
    with torch.no_grad():
        again = attnfuse_ops.attention(q, k, v, causal=True, softcap=5.0)
    return out.detach(), again, *torch.autograd.grad(out.square().sum(), x)


def test_python_threads():
    lengths = [*range(1, 200, 7)] * 4
    with on_threads(2), ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(step, lengths)), list(map(step, lengths)))


def test_forked_workers_after_the_parent_has_used_its_threads():
    lengths = [5, 150, 300, 77]
    with on_threads(2):
        expected = [list(step(length)) for length in lengths]
        loader = torch.utils.data.DataLoader(
            lengths, None, collate_fn=step, num_workers=2, multiprocessing_context="fork"
        )
        torch.testing.assert_close(list(loader), expected)


def in_a_child(function, *args):
    """A forked process starts a peak of its own."""
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *args).result()


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def growth_over_calls(count):
    x, lens = torch.randn(1, 1, 2, 8), torch.tensor([2])
    leaf = x.clone().requires_grad_()

    def calls(numbers, new_every):
        for n in numbers:
            if n % 100 == 1:
                attnfuse_ops.attention(leaf, x, x, dropout=0.1, kv_lens=lens).sum().backward()
            else:  # No cache may keep each new problem for good.
                attnfuse_ops.attention(x, x, x, scale=1.0 + n * (n % new_every == 0))
        gc.collect()
        return peak_bytes(), sys.getallocatedblocks()

    before, after = calls(range(3000), 1), calls(range(count, 2 * count), 20)
    return after[0] - before[0], after[1] - before[1]


def test_a_hundred_thousand_calls_leave_nothing_behind():
    """The caches, full or just emptied, account for less than one object a call."""
    grown_bytes, grown_objects = in_a_child(growth_over_calls, 100_000)
    assert grown_bytes < MIB
    assert grown_objects < 20_000


def peaks_of_training(lengths, options):
    def peak_after(length):
        q, k, v = torch.randn(3, 1, 1, length, 16, requires_grad=True)
        attnfuse_ops.attention(q, k, v, causal=True, **options).sum().backward()
        return peak_bytes()

    start = peak_after(200)
    return [peak_after(length) - start for length in lengths]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": (512, 0), "softcap": 5.0, "dropout": 0.1, "alibi": torch.ones(1)},
        {
            "bias": torch.zeros(1),
            "mask": torch.tensor(True),
            "sinks": torch.ones(1),
            "window": (512, 0),
        },
    ],
    ids=["causal", "variants", "broadcast_terms"],
)
def test_memory_is_linear_at_ten_times_the_length(options):
    lengths = (2048, 20480)
    for length, peak in zip(lengths, in_a_child(peaks_of_training, lengths, options), strict=True):
        # Twenty tensors like q. One bit for each score would already be 50 MiB.
        assert peak < 20 * length * 16 * 4 + 4 * MIB
