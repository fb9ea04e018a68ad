"""The small case of a `Bookkeeper`: a step whose result is known."""

from typing import Any

import torch

from attnfuse_core import Options, Problem, Tensors
from attnfuse_core.bookkeeping import Bookkeeper
from attnfuse_core.store import Store


def misplacement(keeper: Bookkeeper, device: torch.device) -> str:
    """Sequences 0 and 1 share their pages, and 2 is empty. Each adds enough to need a new page."""
    floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
    before = torch.arange(10 * 4 * 8, **floats).view(10, 1, 4, 8)
    starts, slots = [6, 5, 0], torch.tensor([1, 2, 0], device=device)
    rows = torch.tensor([[2, 0, 0], [2, 0, 0], [0, 0, 0]], device=device)
    cache = Store(before.clone(), -before, torch.tensor(starts, device=device), rows, max_len=12)
    k = torch.arange(3 * 4 * 8, **floats).view(3, 1, 4, 8) + 0.5
    new = Tensors(k, k, -k)
    step = Problem.of(new, Options())
    keeper.check_contents(step, new._replace(kv_lens=slots))
    append = keeper.place(cache, slots, step, new, cache.max_len)
    table = append.page_table(cache.max_len)
    append.write(clear=False)
    append.commit()

    held = before[[2, 0]].view(8, 8)
    for b, slot in enumerate(slots.tolist()):
        expected = torch.cat([held[: starts[slot]], k[b, 0]])
        for pool, pages in ((cache.keys, table[b]), (-cache.values, rows[slot])):
            found = pool[pages.clamp(0, len(pool) - 1)].view(-1, 8)[: int(cache.lengths[slot])]
            if not torch.equal(found, expected):
                return "they put tokens in the wrong places"
    return ""
