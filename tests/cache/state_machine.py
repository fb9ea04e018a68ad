"""A cache, and a plain list of tensors that has the same things done to it."""

import collections
import itertools
import random

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

import attnfuse_ops
from attnfuse_core import as_bhsd, from_bhsd
from tests.cache.harness import as_stored, center_of, poison

BATCH, HEADS, DIM = 4, 2, 8


class Machine:
    def __init__(self, seed, failures=None, device="cpu", **kind):
        """`failures` is where assertions are noted, if they don't raise."""
        torch.manual_seed(seed)
        self.random, self.failures, self.device = random.Random(seed), failures, device
        self.storage, self.window = kind.get("storage"), kind.get("window")
        self.max_len = 22 if self.window is None else 90
        self.cache = attnfuse_ops.KVCache(
            BATCH, self.max_len, HEADS, DIM, dtype=torch.float32, device=device, **kind
        )
        self.held = [torch.empty(2, HEADS, 0, DIM)] * BATCH  # keys and values, stacked
        self.floors = [0] * BATCH  # the least lengths that the cache must be able to go back to
        self.swapped = None
        self.refused = collections.Counter()

    def run(self, steps, observe=lambda cache: None):
        """Returns what `observe` made of the cache after each step."""
        history = []
        addresses = [x.data_ptr() for x in self.cache.buffers()]
        actions = [self.append, self.free, self.reorder, self.rollback]
        actions += [self.fork, self.accept, self.swap]
        for action in self.random.choices(actions, [12, 1, 1, 2, 2, 2, 2], k=steps):
            poison(self.cache)
            action()
            self.check()
            history.append(observe(self.cache))
        assert [x.data_ptr() for x in self.cache.buffers()] == addresses
        self.cache.free(range(BATCH))
        assert not self.cache.page_size or self.cache.free_pages() == self.cache.num_pages
        return history

    def check(self):
        cache, pages = self.cache, 0
        assert cache.lengths.tolist() == self.lengths()
        for slot, expected in enumerate(self.held):
            actual = torch.stack(cache.read(slot)).cpu()
            count, length = actual.shape[2], expected.shape[2]
            assert count == length or count >= self.window
            assert torch.equal(actual, expected[:, :, length - count :])
            size = cache.page_size or 1
            pages += -(-length // size) - (length - count) // size
        assert not cache.page_size or cache.num_pages - cache.free_pages() <= pages

    def lengths(self):
        return [x.shape[2] for x in self.held]

    def put(self, slot, tokens, floor):
        self.held[slot], self.floors[slot] = tokens, floor if tokens.shape[2] else 0

    def attempt(self, call, may_fail=()):
        """The reason why it failed, which must be one of those allowed, or None."""
        if self.device != "cpu" and "dropped" in may_fail:
            return "dropped"  # A failed assertion would be the end of the process's GPU.
        try:
            call()
            message = self.failures[0] if self.failures else None
        except ValueError as error:
            message, self.error = str(error), error
        if message is None:
            return None
        if self.failures:
            self.failures.clear()
        (reason,) = [why for why in may_fail if why in message]
        self.refused[reason] += 1
        return reason

    def risks(self, cuts=(), takes_pages=False):
        """`cuts` pairs slots with the lengths that they go back to."""
        too_far = any(0 < length < self.floors[slot] for slot, length in cuts)
        return ["dropped"] * too_far + ["out of pages"] * (takes_pages and self.is_small())

    def is_small(self):
        table = self.cache.table
        return bool(self.cache.page_size) and self.cache.num_pages < table.numel()

    def shorter(self, slot):
        length = self.lengths()[slot]
        return self.random.randint(max(length - self.random.choice([2, 2, 6, 22]), 0), length)

    def free(self):
        slots = self.random.sample(range(BATCH), self.random.randint(0, 3))
        self.cache.free(slots)
        for slot in slots:
            self.put(slot, self.held[slot][:, :, :0], 0)

    def reorder(self):
        indices = self.random.choices(range(BATCH), k=BATCH)
        self.cache.reorder(indices)
        self.held, self.floors = ([x[i] for i in indices] for x in (self.held, self.floors))

    def rollback(self):
        kept = [self.shorter(slot) for slot in range(BATCH)]
        counts = torch.tensor(self.lengths()) - torch.tensor(kept)
        if not self.attempt(lambda: self.cache.rollback(counts), self.risks(enumerate(kept))):
            for slot, n in enumerate(kept):
                self.put(slot, self.held[slot][:, :, :n], self.floors[slot])

    def fork(self):
        source, targets = self.random.randrange(BATCH), self.random.sample(range(BATCH), 2)
        n = self.shorter(source)
        prefix = self.held[source][:, :, :n], self.floors[source]
        if not self.attempt(lambda: self.cache.fork(source, targets, n), self.risks([(source, n)])):
            for target in targets:
                self.put(target, *prefix)

    def accept(self):
        slots, draw = self.random.sample(range(BATCH), 2), self.random
        bases = [self.shorter(slot) for slot in slots]
        tokens = [self.lengths()[slot] - base for slot, base in zip(slots, bases, strict=True)]
        paths = [draw.sample(range(n), draw.randint(0, min(n, 4))) for n in tokens]
        padded = [path + [-1] * (4 - len(path)) for path in paths]
        risks = self.risks([(slot, max(n, 1)) for slot, n in zip(slots, bases, strict=True)], True)
        if not self.attempt(lambda: self.cache.accept(padded, tokens, slots), risks):
            for slot, base, path in zip(slots, bases, paths, strict=True):
                order = [*range(base), *(base + node for node in path)]
                self.put(slot, self.held[slot][:, :, order], self.floors[slot])

    def swap(self):
        """Saves two sequences, or loads the two that were saved last."""
        slots = self.random.sample(range(BATCH), 2)
        if self.swapped is None:
            saved = self.in_other_pages(self.cache.save(slots))
            self.swapped = saved, [(self.held[i], self.floors[i]) for i in slots]
        elif not self.attempt(
            lambda: self.cache.load(self.swapped[0], slots), self.risks((), True)
        ):
            for slot, sequence in zip(slots, self.swapped[1], strict=True):
                self.put(slot, *sequence)
            self.swapped = None

    def in_other_pages(self, saved):
        """A window may then have dropped part of one of our pages."""
        kind = {"storage": self.storage, "window": self.window}
        kind["max_rollback"] = self.cache.max_rollback
        kind["page_size"] = (self.cache.keys.shape[2], 1, 7)[sum(self.lengths()) % 3]
        other = attnfuse_ops.KVCache(2, self.max_len, HEADS, DIM, dtype=torch.float32, **kind)
        other.load(saved)
        return other.save()

    def append(self):
        draw = self.random
        count, layout = draw.randint(1, BATCH), draw.choice(["bhsd", "bshd", "sbhd", "thd"])
        named, ragged = draw.random() < 0.6, draw.random() < 0.4
        slots = draw.sample(range(BATCH), count) if named else list(range(count))
        sizes = [*range(7), *([] if self.window is None else [16, 17, 41])]
        added = draw.choices(sizes, k=count)
        added = added if ragged else [draw.choice([1, 1, 1, added[0] or 3])] * count
        new = [torch.randn(3, HEADS, n, DIM) for n in added]
        for slot, x in zip(slots, new, strict=True):  # Some keys lie near their sequence's center.
            near = (
                self.held[slot][0, :, :1]
                if self.lengths()[slot]
                else 3 * torch.randn(HEADS, 1, DIM)
            )
            x[1] += near * (self.storage is not None) * (torch.rand(HEADS, x.shape[2], 1) < 0.7)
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
        qkv = [from_bhsd(x, layout).to(self.device) for x in qkv]
        call = {name: x.to(self.device) for name, x in call.items()}
        call |= {"layout": layout, "causal": True, "window": (self.window, 0), "cache": self.cache}
        # A mask that hides nothing makes a window's step count keys from the start.
        if layout != "thd" and draw.random() < 0.3:
            call["mask"] = torch.ones(self.max_len, dtype=torch.bool, device=self.device)
        if (out := self.step(slots, added, lambda: attnfuse_ops.attention(*qkv, **call))) is None:
            return
        out = as_bhsd(out, layout).cpu()
        for b, (slot, x, n) in enumerate(zip(slots, new, added, strict=True)):
            if not n:
                continue
            start = self.lengths()[slot]
            center = (
                None
                if (centers := self.cache.key_centers) is None
                else centers[slot, :, None].cpu()
            )
            assert center is None or start or torch.equal(center, center_of(x[1]))
            stored = as_stored(x[1], self.storage, center), as_stored(x[2], self.storage)
            k, v = tokens = torch.cat([self.held[slot], torch.stack(stored)], dim=2)
            floor = 0 if self.window is None else start + n * (n > 16) - self.cache.max_rollback
            self.put(slot, tokens, max(floor, self.floors[slot]))
            behind = torch.arange(start, start + n)[:, None] - torch.arange(start + n)
            seen = (behind >= 0) & (
                behind <= (self.max_len if self.window is None else self.window)
            )
            actual = out[0, :, offsets[b] :] if layout == "thd" else out[b]
            torch.testing.assert_close(
                actual[:, :n], scaled_dot_product_attention(x[0], k, v, seen)
            )

    def step(self, slots, added, attend):
        """The output, or None if there was no room. It fails exactly when it was said to."""
        expected, counts, results = None, None, []
        if any(self.lengths()[i] + n > self.max_len for i, n in zip(slots, added, strict=True)):
            expected = "full"
        elif self.cache.page_size:
            counts = int(self.cache.pages_needed(added, slots)), int(self.cache.free_pages())
            expected = "out of pages" if counts[0] > counts[1] else None
        assert (
            self.attempt(lambda: results.append(attend()), [expected] * bool(expected)) == expected
        )
        if expected == "out of pages" and self.failures is None and self.device == "cpu":
            assert (self.error.needed, self.error.free) == counts
        return None if expected else results[0]
