"""Cuts the scores of some queries and some keys into blocks that one kernel call each can compute.

A kernel aligns the diagonal with a corner of its scores, and a window must contain the diagonal. So
each block is trimmed to the rows and keys that meet within the window. Its first row then sees its
first key and its last row its last key, so either corner will do, and every row has a key.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnfuse_core import Problem


class ScoreBlock(NamedTuple):
    # Indices into the tensors that a rank holds.
    rows: slice
    keys: slice
    # The window and alignment, relative to this block.
    left: int | None
    right: int | None
    align: str
    # With ALiBi, if the true diagonal misses the block's corners, which no kernel can express: the
    # first row's position minus the first key's.
    far_diagonal: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.keys.stop - self.keys.start


def blocks_between(
    problem: Problem, rows: Sequence[range], keys: Sequence[range]
) -> list[ScoreBlock]:
    """All that is visible between chunks of queries and of keys, each side held end to end."""
    offset = problem.kv_len - problem.q_len if problem.align == "bottom_right" else 0
    diagonals = [range(chunk.start + offset, chunk.stop + offset) for chunk in rows]
    return [
        _block(problem, seeing, seen, row_origin, key_origin)
        for row_chunk, row_origin in _with_origins(diagonals)
        for key_chunk, key_origin in _with_origins(keys)
        for seeing, seen in _pieces(problem, row_chunk, key_chunk)
    ]


def _with_origins(chunks: Sequence[range]) -> Iterator[tuple[range, int]]:
    """Each chunk, and the offset to subtract from its positions to index the local tensor."""
    held = 0
    for chunk in chunks:
        yield chunk, chunk.start - held
        held += len(chunk)


def _pieces(problem: Problem, rows: range, keys: range) -> list[tuple[range, range]]:
    """The visible parts of a pair of chunks. `rows` holds each row's diagonal key position."""
    if not rows or not keys:
        return []
    rows, keys = (
        _within(rows, keys, before=problem.right, after=problem.left),
        _within(keys, rows, before=problem.left, after=problem.right),
    )
    if not rows or not keys:
        return []
    if not problem.has_alibi or _has_corner(rows, keys) or _is_one_sided(rows, keys):
        return [(rows, keys)]
    # ALiBi bends at the diagonal, so cut where that enters.
    if (at := rows.start - keys.start) > 0:
        return _pieces(problem, rows, keys[:at]) + _pieces(problem, rows, keys[at:])
    return _pieces(problem, rows[:-at], keys) + _pieces(problem, rows[-at:], keys)


def _within(these: range, those: range, before: int | None, after: int | None) -> range:
    start = these.start if before is None else max(these.start, those.start - before)
    stop = these.stop if after is None else min(these.stop, those.stop + after)
    return range(start, stop)


def _has_corner(rows: range, keys: range) -> bool:
    return rows.start == keys.start or rows.stop == keys.stop


def _is_one_sided(rows: range, keys: range) -> bool:
    return rows[0] >= keys[-1] or rows[-1] <= keys[0]


def _block(
    problem: Problem, rows: range, keys: range, row_origin: int, key_origin: int
) -> ScoreBlock:
    # `drift` is how far the kernel's diagonal lies past the true one.
    at_top = rows.start == keys.start or rows.stop != keys.stop
    drift = keys.start - rows.start if at_top else 0
    left, right = problem.left, problem.right
    return ScoreBlock(
        rows=slice(rows.start - row_origin, rows.stop - row_origin),
        keys=slice(keys.start - key_origin, keys.stop - key_origin),
        left=None if left is None or rows[-1] - left <= keys[0] else left + drift,
        right=None if right is None or rows[0] + right >= keys[-1] else right - drift,
        align="top_left" if at_top else "bottom_right",
        far_diagonal=-drift if problem.has_alibi and drift else None,
    )
