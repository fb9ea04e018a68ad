"""A sparse mask's density, and the picture that printing it shows."""

import torch
from torch import Tensor

from attnfuse_core.runs import ceil_div, unpacked
from attnfuse_core.sparse import GROUP, dense_mask, shape_of

_SHADES = "·░▒▓█"
_LINES, _COLUMNS = 16, 32  # A character is twice as tall as it is wide.
_SAMPLES = 4  # queries to a line


def density(queries: Tensor, keys: Tensor, table: Tensor) -> float:
    batch, heads, q_len, kv_len = shape_of(queries, keys)
    runs = unpacked(queries, table, batch, heads, q_len)
    real = q_len - runs.row % max(ceil_div(q_len, GROUP), 1) * GROUP
    widths = runs.end.clamp(max=kv_len) - runs.begin
    seen = sum(int((widths * (runs.value >> n & 1) * (n < real)).sum()) for n in range(GROUP))
    return seen / max(batch * heads * q_len * kv_len, 1)


def picture(queries: Tensor, keys: Tensor, table: Tensor) -> list[str]:
    """Draws the first head of the first sequence, from a sample of its queries."""
    shape = _, _, q_len, kv_len = shape_of(queries, keys)
    if 0 in shape:
        return []
    count = min(q_len, _LINES * _SAMPLES)
    sample = queries[0, 0, (2 * torch.arange(count) + 1) * q_len // (2 * count)]
    rows = torch.stack([dense_mask(x, table, kv_len) for x in sample]).cpu().float()
    cells = min(q_len, _LINES), min(kv_len, _COLUMNS)
    shares = torch.nn.functional.adaptive_avg_pool2d(rows[None], cells)[0]
    # Only a cell that is wholly hidden or wholly seen gets the first or the last shade.
    shades = (shares * (len(_SHADES) - 2)).ceil().long() + (shares == 1)
    width = _COLUMNS // max(cells[1], _LINES)
    return ["".join(_SHADES[n] * width for n in line) for line in shades.tolist()]
