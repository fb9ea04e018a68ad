"""What the tests of the cache share."""

import contextlib
from unittest import mock

import pytest
import torch

import attnfuse_cpu
import attnfuse_ops
from attnfuse_core import contents
from attnfuse_ops.cache import long_step, op, pages, torch_append, window
from attnfuse_ops.runtime.plans import forget

KINDS = {"contiguous": {}, "paged": {"page_size": 4}}
over_the_kinds = pytest.mark.parametrize("paging", KINDS.values(), ids=KINDS)
STORAGES = [torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float16]

Q_HEADS, KV_HEADS, LENGTH = 4, 2, 37
_generator = torch.Generator().manual_seed(0)
VARIANTS = {
    "plain": {},
    "window": {"window": (5, 0)},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": torch.randn(Q_HEADS, generator=_generator)},
    "alibi": {"alibi": torch.rand(Q_HEADS, generator=_generator)},
    "bias": {"bias": torch.randn(2, Q_HEADS, 1, LENGTH, generator=_generator)},
    "mask": {"mask": torch.arange(LENGTH) % 3 != 1},
}
SDPA_VARIANTS = ("plain", "window", "bias", "mask")


def check_decoding(backend, variant, paging, dtype=torch.float32, device="cpu", steps=None):
    """A prefill, a chunk and then single tokens give what the reference gives in one full pass."""
    torch.manual_seed(0)
    q = torch.randn(2, Q_HEADS, LENGTH, 16, device=device).to(dtype)
    k = torch.randn(2, KV_HEADS, LENGTH, 16, device=device).to(dtype)
    v = torch.randn(2, KV_HEADS, LENGTH, 8, device=device).to(dtype)
    options = {"causal": True, "return_lse": True}
    for name, x in VARIANTS[variant].items():
        options[name] = x.to(device) if torch.is_tensor(x) else x
    if "bias" in options:
        options["bias"] = options["bias"].to(dtype)
    full = attnfuse_ops.attention(
        q.double(), k.double(), v.double(), backend="reference", **options
    )

    cache = attnfuse_ops.KVCache(
        3, 40, KV_HEADS, 16, v_head_dim=8, dtype=dtype, device=device, **paging
    )
    poison(cache)
    steps = steps or [18, 5, 1, 1, 1, 1, 1, 1]
    parts = [
        attnfuse_ops.attention(*new, cache=cache, backend=backend, **options)
        for new in zip(*(x[:, :, : sum(steps)].split(steps, dim=2) for x in (q, k, v)), strict=True)
    ]
    assert cache.lengths.tolist() == [sum(steps), sum(steps), 0]
    tolerance = (
        16 * torch.finfo(dtype).eps if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    )
    for pieces, expected in zip(zip(*parts, strict=True), full, strict=True):
        actual, expected = torch.cat(pieces, dim=2).double(), expected[:, :, : sum(steps)]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def check_minus_one_behind_the_window(backend, queries, size):
    """Page 0 holds NaN, so a backend that only clamps page numbers fails."""
    q, (k, v) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 2, 240, 8)
    lengths = torch.tensor([240, 131])
    call = {"kv_lens": lengths, "window": (30, 0), "backend": backend}
    expected = attnfuse_ops.attention(q, k, v, **call)
    pages = (x.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1) for x in (k, v))
    pools = [torch.cat([torch.full_like(x[:1], torch.nan), x]) for x in pages]
    table = 1 + torch.arange(480 // size).view(2, -1)
    behind = (lengths - queries - 30) // size
    table[torch.arange(240 // size) < behind[:, None]] = -1
    torch.testing.assert_close(
        attnfuse_ops.attention(q, *pools, page_table=table, **call), expected
    )

    with pytest.raises(ValueError, match="page_table must name pages"):
        attnfuse_ops.attention(q, *pools, page_table=table, align="top_left", **call)
    table[1, behind[1]] = -1
    with pytest.raises(ValueError, match="or hold -1 behind the window"):
        attnfuse_ops.attention(q, *pools, page_table=table, **call)


def as_stored(x, storage, center=None):
    """The float32 values that a cache keeps of x, by the manual. Keys have a center."""
    if storage is None or storage.itemsize == 2:
        return x.to(storage or x.dtype).float()
    x, largest = x.float(), 127 if storage == torch.int8 else 448
    scale = (x.abs().amax(-1, keepdim=True) * (1 / largest)).clamp(min=2**-126)
    rounded = ((x / scale).round() if storage == torch.int8 else (x / scale).to(storage)).float()
    if center is None:
        return rounded * scale
    is_near = 2 * (x - center).abs().amax(-1, keepdim=True) < x.abs().amax(-1, keepdim=True)
    return (as_stored(x - center, storage) + center).where(is_near, rounded * scale)


def center_of(k):
    """That of sequences whose first step has these keys, [..., tokens, D]."""
    tokens = [min(token, k.shape[-2] - 1) for token in (1, 2, 3)]
    return k[..., tokens, :].float().median(-2, keepdim=True).values


def with_a_constant_part(k):
    """As a key bias gives them. Each sequence and head of [B, H, S, D] has its own."""
    constant = torch.nn.functional.pad(torch.tensor([130.0, -90, 110, 60]), (0, k.shape[3] - 4))
    rows = [constant.roll(n) for n in range(k.shape[0] * k.shape[1])]
    return k + torch.stack(rows).view(*k.shape[:2], 1, -1).to(k)


CONSTANT_VARIANTS = {
    "plain": {},
    "softcap": {"softcap": 30.0},
    "sinks": {"sinks": torch.tensor([-9.0, 0, 4, 20])},
}


def check_a_constant_part(backend, storage, steps, dtype, device="cpu", dim=64, **kind):
    """Keys with a large constant part lose no more than others, in outputs or in lse."""
    torch.manual_seed(0)
    variant = kind.pop("variant", {})
    call = {name: x.to(device) if torch.is_tensor(x) else x for name, x in variant.items()}
    call |= {"window": (kind.get("window"), 0), "return_lse": True}
    q, k, v = (torch.randn(2, h, sum(steps), dim, device=device).to(dtype) for h in (4, 2, 2))
    k = with_a_constant_part(k)
    cache = attnfuse_ops.KVCache(3, 99, 2, dim, dtype=dtype, device=device, storage=storage, **kind)
    poison(cache)
    slots = torch.tensor([2, 0], device=device)
    parts = [
        attnfuse_ops.attention(*new, cache=cache, slots=slots, backend=backend, **call)
        for new in zip(*(x.split(steps, dim=2) for x in (q, k, v)), strict=True)
    ]
    out, lse = (torch.cat(x, dim=2).double() for x in zip(*parts, strict=True))
    exact = attnfuse_ops.attention(q.double(), k.double(), v.double(), backend="reference", **call)
    allowed = 0.015 if storage == torch.int8 else 0.06
    assert (out - exact[0]).norm() < allowed * exact[0].norm()
    assert (lse - exact[1]).abs().mean() < allowed
    held = cache.read(2)[0]
    assert (held - k[0, :, -held.shape[1] :]).float().square().mean().sqrt() < allowed


def allocated(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def poison(cache):
    """Puts NaN in every slot that no sequence holds."""
    count, _, size, _ = cache.keys.shape
    unused = torch.ones(count, size, dtype=torch.bool, device=cache.keys.device)
    for row, length in enumerate(cache._store().held.tolist()):
        at = torch.arange(length, device=unused.device)
        unused[row if cache.table is None else cache.table[row, at // size], at % size] = False
    for pool in cache._store().pools[-2:]:  # With 8 bits, the scales
        pool.transpose(1, 2)[unused] = torch.nan


@contextlib.contextmanager
def steps_bound_by(bind_step):
    """Replaces the CPU backend's hook. With None, torch's operators take every step."""
    forget()
    try:
        with mock.patch.object(attnfuse_cpu, "bind_step", bind_step):
            yield
    finally:
        forget()


def inside_the_op():
    """Lets a dispatch mode see what a step does, where it would see one op."""
    return mock.patch.object(op, "enter", lambda way, given: op._run(*given))


def as_on_a_device(monkeypatch):
    """Takes the paths of a GPU, where the host reads nothing and a failed assertion stops nothing.

    Returns the list in which failed assertions are noted.
    """
    failures, bind = [], op._bind
    monkeypatch.setattr(attnfuse_cpu, "bind_step", None)
    # The memo must neither bring the CPU's kernel into this patch, nor take a plan out of it.
    monkeypatch.setattr(op, "_bind", lambda *call: bind(*call)._replace(is_final=False))
    forget()
    for module in (long_step, pages, torch_append, window, contents):
        monkeypatch.setattr(module, "is_readable", lambda x: False)
    monkeypatch.setattr(torch, "_assert_async", lambda valid, rule: valid or failures.append(rule))
    return failures
