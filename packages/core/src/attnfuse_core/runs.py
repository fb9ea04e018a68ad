"""Arithmetic on runs, in time and memory that follow their number. See `attnfuse_core.sparse`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core.sparse import BLOCK, FULL, GROUP, OPEN_END, PARTIAL, place_of

EVERY_QUERY = 2**GROUP - 1
_GROUPS_IN_A_BLOCK = BLOCK // GROUP


class Runs(NamedTuple):
    """Each field is [N], in int64. A mask's rows count its groups, head after head."""

    row: Tensor
    begin: Tensor
    end: Tensor
    value: Tensor

    def kept(self, keep: Tensor) -> "Runs":
        chosen = keep.nonzero()[:, 0]
        return Runs(*[x[chosen] for x in self])


def ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor


def added(*terms: Runs, join: Callable[..., Tensor] = torch.positive) -> Runs:
    """Adds up each term's values where they overlap, and gives the runs of `join(*totals)`."""
    places = torch.cat([place_of(x.row, edge) for x in terms for edge in (x.begin, x.end)])
    places, order = places.sort()
    steps = torch.block_diag(*[torch.cat([x.value, -x.value])[None] for x in terms])
    # Each row's steps add up to 0, so one running sum serves them all.
    totals = steps[:, order].cumsum(1)
    is_last = places != torch.cat([places[1:], places.new_full((1,), -1)])[: len(places)]
    places, values = places[is_last], join(*totals[:, is_last])
    changes = values.diff(prepend=values.new_zeros(1)) != 0
    places, values = places[changes], values[changes]
    row, position = places // (2 * OPEN_END), places % (2 * OPEN_END)
    return Runs(row[:-1], position[:-1], position[1:], values[:-1]).kept(values[:-1] != 0)


def packed(runs: Runs, batch: int, heads: int, q_len: int, kv_len: int) -> list[Tensor]:
    """The three tensors of a mask whose groups have these runs."""
    groups, q_blocks, k_blocks = (
        ceil_div(n, size) for n, size in ((q_len, GROUP), (q_len, BLOCK), (kv_len, BLOCK))
    )
    by_query = _by_block(runs, groups, q_blocks, k_blocks)
    by_key = _transposed(by_query, q_blocks, k_blocks)

    tables: list[Tensor] = []

    def listed(runs: Runs, rows: int, tokens: int, each: int) -> Tensor:
        """Adds the runs to the table, and returns each token's (first, end) in it."""
        start = sum(map(len, tables))
        wanted = torch.arange(batch * heads * rows + 1, device=runs.row.device)
        edges = torch.searchsorted(runs.row.contiguous(), wanted) + start
        tables.append(torch.stack([edges[runs.row], *runs[1:]], dim=1))
        lists = torch.stack([edges[:-1], edges[1:]], dim=1).view(batch, heads, rows, 2).int()
        return lists.repeat_interleave(each, dim=2)[:, :, :tokens]

    of_group = listed(runs, groups, q_len, GROUP)
    bit = (1 << torch.arange(q_len, device=runs.row.device) % GROUP).int()
    of_block = listed(_in_tokens(by_query, k_blocks), q_blocks, q_len, BLOCK)
    queries = torch.cat([of_group, bit[:, None].expand(batch, heads, -1, 1), of_block], dim=3)
    keys = listed(_in_tokens(by_key, q_blocks), k_blocks, kv_len, BLOCK).mT
    # Two runs of no list: torch.compile would make a graph of its own for a size of 0 or 1.
    spare = runs.row.new_tensor([sum(map(len, tables)), 0, 0, 0]).expand(2, 4)
    keys = keys.clone(memory_format=torch.contiguous_format)
    return [queries, keys, torch.cat([*tables, spare]).int()]


def unpacked(queries: Tensor, table: Tensor, batch: int, heads: int, q_len: int) -> Runs:
    """The runs of a mask's groups, once it is broadcast to these sizes."""
    lists = queries[:, :, ::GROUP, :2].expand(batch, heads, ceil_div(q_len, GROUP), 2)
    row, index = each_in(*lists.reshape(-1, 2).long().unbind(1))
    _, begin, end, word = table[index].long().unbind(1)
    return Runs(row, begin, end, word & EVERY_QUERY)


def excerpt(queries: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows of `sparse_queries`, as `mask_at` needs them, with a table of only their runs."""
    first, end = queries[..., :2].long().clamp(0, len(table)).unbind(-1)
    lists, list_of_query = place_of(first, end.maximum(first)).unique(return_inverse=True)
    first, end = lists // (2 * OPEN_END), lists % (2 * OPEN_END)
    owner, index = each_in(first, end)
    ends = (end - first).cumsum(0)
    edges = torch.stack([ends - (end - first), ends], dim=1).int()
    runs = torch.cat([edges[owner, :1], table[index, 1:]], dim=1)
    spare = table.new_tensor([[len(runs), 0, 0, 0]])  # A search needs somewhere to land.
    return torch.cat([edges[list_of_query], queries[..., 2:3]], dim=-1), torch.cat([runs, spare])


def covered(table: Tensor, within: range, unit: int) -> Tensor:
    """The keys of `within` that lie in some run, once each run is widened to whole `unit`s."""
    _, begin, end, _ = table.long().unbind(1)
    begin, end = (
        x.clamp(within.start, within.stop) for x in (begin // unit * unit, -(-end // unit) * unit)
    )
    runs = Runs(torch.zeros_like(begin), begin, end, torch.ones_like(begin)).kept(begin < end)
    union = added(runs, join=torch.sign)
    return each_in(union.begin, union.end)[1]


def each_in(begin: Tensor | int, end: Tensor) -> tuple[Tensor, Tensor]:
    """Lists every number in these ranges. Returns each one's range, and the numbers."""
    counts = end - begin
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(len(owner), device=owner.device) + (end - counts.cumsum(0))[owner]


def _by_block(runs: Runs, groups: int, q_blocks: int, k_blocks: int) -> Runs:
    """Which blocks of keys each block of queries sees, and whether it sees them whole."""
    group = runs.row % max(groups, 1)
    row = runs.row // max(groups, 1) * q_blocks + group // _GROUPS_IN_A_BLOCK
    # The last group also stands for those that its block lacks.
    count = torch.where(group == groups - 1, _GROUPS_IN_A_BLOCK - group % _GROUPS_IN_A_BLOCK, 1)
    touched = Runs(row, runs.begin // BLOCK, (-(-runs.end // BLOCK)).clamp(max=k_blocks), count)
    covered = Runs(row, -(-runs.begin // BLOCK), (runs.end // BLOCK).clamp(max=k_blocks), count)
    covered = covered.kept((runs.value == EVERY_QUERY) & (covered.begin < covered.end))

    def kind(touching: Tensor, covering: Tensor) -> Tensor:
        return torch.where(covering == _GROUPS_IN_A_BLOCK, FULL, (touching > 0) * PARTIAL)

    return added(touched, covered, join=kind)


def _transposed(runs: Runs, rows: int, columns: int) -> Runs:
    """Only where a row differs from the one above it can a column's run begin or end."""
    padded = runs.row + runs.row // max(rows, 1)  # Each head gains an empty row at its end.
    steps = added(runs._replace(row=padded), runs._replace(row=padded + 1), join=torch.sub)
    owner, column = each_in(steps.begin, steps.end)
    plane, row = steps.row[owner] // (rows + 1), steps.row[owner] % (rows + 1)
    ends = torch.full_like(row, rows)
    return added(Runs(plane * columns + column, row, ends, steps.value[owner]))


def _in_tokens(runs: Runs, blocks: int) -> Runs:
    ends = torch.where(runs.end < blocks, runs.end * BLOCK, OPEN_END)
    return runs._replace(begin=runs.begin * BLOCK, end=ends)
