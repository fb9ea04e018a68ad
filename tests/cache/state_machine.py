"""A cache, and a plain list of tensors that has the same things done to it."""

import collections
import itertools
import random

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

import attnfuse
from attnfuse_core import as_bhsd, from_bhsd
from tests.cache.harness import poison

BATCH, MAX_LEN, HEADS, DIM = 4, 22, 2, 8


class Machine:
    def __init__(self, seed, failures=None, device="cpu", **paging):
        """`failures` is where assertions are noted, if they don't raise."""
        torch.manual_seed(seed)
        self.random, self.failures, self.device = random.Random(seed), failures, device
        self.cache = attnfuse.KVCache(
            BATCH, MAX_LEN, HEADS, DIM, dtype=torch.float32, device=device, **paging
        )
        self.held = [torch.empty(2, HEADS, 0, DIM)] * BATCH  # keys and values, stacked
        self.refused = collections.Counter()

    def run(self, steps, observe=lambda cache: None):
        """Returns what `observe` made of the cache after each step."""
        history = []
        addresses = [x.data_ptr() for x in self.cache.buffers()]
        actions = [self.append, self.free, self.reorder, self.rollback]
        for action in self.random.choices(actions, [10, 1, 2, 2], k=steps):
            poison(self.cache)
            action()
            assert self.cache.lengths.tolist() == self.lengths()
            for slot, expected in enumerate(self.held):
                assert torch.equal(torch.stack(self.cache.read(slot)).cpu(), expected)
            history.append(observe(self.cache))
        assert [x.data_ptr() for x in self.cache.buffers()] == addresses
        self.cache.reset()
        assert not self.cache.page_size or self.cache.free_pages() == self.cache.num_pages
        return history

    def lengths(self):
        return [x.shape[2] for x in self.held]

    def free(self):
        slots = self.random.sample(range(BATCH), self.random.randint(0, 3))
        self.cache.free(slots)
        self.held = [x[:, :, :0] if i in slots else x for i, x in enumerate(self.held)]

    def reorder(self):
        indices = self.random.choices(range(BATCH), k=BATCH)
        self.cache.reorder(indices)
        self.held = [self.held[i] for i in indices]

    def rollback(self):
        kept = [self.random.randint(max(n - 6, 0), n) for n in self.lengths()]
        self.cache.rollback(torch.tensor(self.lengths()) - torch.tensor(kept))
        self.held = [x[:, :, :n] for x, n in zip(self.held, kept, strict=True)]

    def append(self):
        draw = self.random
        count, layout = draw.randint(1, BATCH), draw.choice(["bhsd", "bshd", "sbhd", "thd"])
        named, ragged = draw.random() < 0.6, draw.random() < 0.4
        slots = draw.sample(range(BATCH), count) if named else list(range(count))
        added = draw.choices(range(7), k=count) if ragged else [draw.choice([1, 1, 1, 3])] * count
        if self.device != "cpu" and any(
            self.lengths()[slot] + n > MAX_LEN for slot, n in zip(slots, added, strict=True)
        ):
            return  # A failed assertion would be the end of the process's GPU.
        new = [torch.randn(3, HEADS, n, DIM) for n in added]
        offsets = [0, *itertools.accumulate(added)]

        call = {"slots": torch.tensor(slots)} if named else {}
        if layout == "thd":
            qkv = torch.cat(new, dim=2)[:, None]
            call[draw.choice(["cu_seqlens_q", "cu_seqlens_kv"])] = torch.tensor(offsets).int()
        else:
            padded = [pad(x, (0, 0, 0, max(added) - x.shape[2]), value=torch.nan) for x in new]
            qkv = torch.stack(padded, dim=1)
            if ragged:
                call[draw.choice(["q_lens", "kv_lens"])] = torch.tensor(added)
        out = self.attend([from_bhsd(x, layout) for x in qkv], layout, call)
        if out is None:
            return
        for b, (slot, x) in enumerate(zip(slots, new, strict=True)):
            k, v = self.held[slot] = torch.cat([self.held[slot], x[1:]], dim=2)
            if n := added[b]:
                expected = scaled_dot_product_attention(
                    x[0], k, v, causal_lower_right(n, k.shape[1])
                )
                actual = out[0, :, offsets[b] :] if layout == "thd" else out[b]
                torch.testing.assert_close(actual[:, :n], expected)

    def attend(self, qkv, layout, call):
        """The output, or None if there was no room."""
        qkv = [x.to(self.device) for x in qkv]
        call = {name: x.to(self.device) for name, x in call.items()}
        try:
            out = attnfuse.attention(*qkv, layout=layout, causal=True, cache=self.cache, **call)
            message = self.failures.pop() if self.failures else None
        except ValueError as error:
            message = str(error)
        if message is None:
            return as_bhsd(out, layout).cpu()
        (reason,) = [why for why in ("full", "out of pages") if why in message]
        self.refused[reason] += 1
        return None
