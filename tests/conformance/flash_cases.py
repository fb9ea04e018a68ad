"""`flash_attn_with_kvcache` on any backend: left padding, rows of padding, and `num_splits=1`."""

import functools

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

from attnfuse_flash import flash_attn_with_kvcache
from attnfuse_ops.library import route

STORES = ["own_rows", "cache_batch_idx", "block_table"]
BLOCK = 16


def force(monkeypatch, backend):
    """flash-attn's signature has no place for a backend."""
    attend = route.attend

    def forced(tensors, options):
        return attend(tensors, options._replace(backend=backend))

    monkeypatch.setattr("attnfuse_ops.library.route.attend", forced)
    monkeypatch.setattr("attnfuse_ops.calls.functional.attend", forced)


class Batch:
    """Sequences that span `(start, end)` of their rows, in caches that hold NaN everywhere else."""

    def __init__(self, spans, queries, dtype=torch.float32, device="cpu", heads=(4, 2), dim=32):
        torch.manual_seed(0)
        noise = functools.partial(torch.randn, dtype=dtype, device=device)
        self.spans, self.integers = spans, functools.partial(torch.tensor, device=device)
        self.q = noise(len(spans), queries, heads[0], dim)
        self.new = noise(2, len(spans), queries, heads[1], dim)
        self.held = [noise(2, end - start, heads[1], dim) for start, end in spans]

    def call(self, store, rows=None, pads=True):
        """The arguments for some of the sequences. Without `pads`, each starts at 0."""
        rows = list(range(len(self.spans))) if rows is None else rows
        spans = [self.spans[b] if pads else (0, self.held[b].shape[1]) for b in rows]
        blocks = -(-(max(end for _, end in spans) + self.q.shape[1]) // BLOCK)
        caches = self.q.new_full((2, len(rows), blocks * BLOCK, *self.new.shape[3:]), torch.nan)
        for row, (b, (start, end)) in enumerate(zip(rows, spans, strict=True)):
            caches[:, row, start:end] = self.held[b]
        starts, ends = self.integers(spans).int().unbind(1)
        call = {"q": self.q[rows], "k": self.new[0, rows], "v": self.new[1, rows]}
        call |= {"cache_seqlens": ends, "cache_leftpad": starts if pads else None}
        if store == "block_table":
            caches = caches.unflatten(2, (blocks, BLOCK)).flatten(1, 2)
        if store != "own_rows":
            caches = caches.flip(1)
            order = self.integers(range(caches.shape[1])).int().flip(0)
            call[store] = order.view(len(rows), -1) if store == "block_table" else order
        return call | {"k_cache": caches[0], "v_cache": caches[1], "causal": True}

    def check(self, out, b):
        """Against torch's SDPA on the sequence's own tokens."""
        k, v = torch.cat([self.held[b], self.new[:, b]], dim=1).transpose(1, 2).cpu().double()
        q = self.q[b].transpose(0, 1).cpu().double()
        mask = causal_lower_right(q.shape[1], k.shape[1])._materialize(q.device)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        allowed = max(4 * torch.finfo(out.dtype).eps, 1e-5)
        assert_close(out[b].transpose(0, 1).cpu().double(), expected, rtol=allowed, atol=allowed)


def check_left_padding(store, queries, longest=300, **settings):
    batch = Batch([(0, 70), (5, 5), (longest // 2 + 3, longest), (64, 65)], queries, **settings)
    out = flash_attn_with_kvcache(**batch.call(store))
    for b in range(4):
        batch.check(out, b)


def check_rows_of_padding(store, queries, padding, by="cache_seqlens", run=None, **settings):
    batch = Batch([(0, 0), (0, 20), (0, 7), (0, 0)], queries, **settings)
    call, run = batch.call(store, pads=False), run or flash_attn_with_kvcache
    caches = call["k_cache"], call["v_cache"]
    for name in by.split(","):
        call[name][padding] = -1
    live = [b for b in range(4) if b not in padding]
    written = sum(int(x.isfinite().sum()) for x in (*caches, batch.new[:, live]))

    out, lse = run(**call, return_softmax_lse=True)
    assert sum(int(x.isfinite().sum()) for x in caches) == written
    assert not out[padding].any() and (lse[padding] == torch.inf).all()
    for b in live:
        batch.check(out, b)


def check_same_bits(store, queries, longest, between=lambda: None, options=None, **settings):
    """`between` may change what else must not matter."""
    batch = Batch([(3, longest), (0, 40), (70, longest // 2), (9, 150)], queries, **settings)
    batch.held[3][1, -1] = torch.nan  # A neighbour's fault must not show either.
    run = functools.partial(flash_attn_with_kvcache, num_splits=1, return_softmax_lse=True)
    out, lse = run(**batch.call(store), **options or {})
    for b in range(3):
        between()
        alone = run(**batch.call(store, [b], pads=False), **options or {})
        assert_close(alone, (out[b, None], lse[b, None]), rtol=0, atol=0)
        if not options:
            batch.check(out, b)
