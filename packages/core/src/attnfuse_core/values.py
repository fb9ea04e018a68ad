"""Checks of what tensors hold. No earlier call can vouch for these, so each call repeats them."""

import torch
from torch import Tensor

from attnfuse_core.call import Tensors
from attnfuse_core.contents import is_readable, require
from attnfuse_core.problem import Problem
from attnfuse_core.validation import MAX_LENGTH, check_shapes


def has_values_to_check(problem: Problem) -> bool:
    return problem.uneven or problem.fp8


def check_values(problem: Problem, tensors: Tensors) -> None:
    """Checks lengths, offsets, pages and scales."""
    check_longest(problem, tensors)
    check_contents(problem, tensors)


def check_longest(problem: Problem, tensors: Tensors) -> None:
    """The host's part: the longest sequences, which the problem may have had to look up."""
    if max(problem.q_len, problem.kv_len) > MAX_LENGTH:
        got = f"{problem.q_len} queries and {problem.kv_len} keys"
        rule = f"max_seqlen_q, max_seqlen_kv and page_table may span {MAX_LENGTH} tokens"
        raise ValueError(f"{rule}, got {got}")
    # Only now are the longest lengths sure to be known.
    if problem.layout == "thd" and (problem.biases or problem.mask or problem.others):
        check_shapes(tensors, problem.batch, problem.q_heads, problem.q_len, problem.kv_len)


def check_contents(problem: Problem, tensors: Tensors) -> None:
    """The part that reads tensors. On a GPU, a backend's `Bookkeeper` does it in one launch."""
    for side, x, offsets, lens, longest in (
        ("q", tensors.q, tensors.cu_seqlens_q, tensors.q_lens, problem.q_len),
        ("kv", tensors.k, tensors.cu_seqlens_kv, tensors.kv_lens, problem.kv_len),
    ):
        room: Tensor | int = longest
        if offsets is not None:
            room = offsets.diff()
            rising = (offsets[1:] >= offsets[:-1]).all()  # A difference could wrap around.
            valid = (offsets[0] == 0) & rising & (offsets[-1] <= len(x))
            rule = f"cu_seqlens_{side} must start at 0, never fall and end within {len(x)} tokens"
            require(valid, rule, offsets)
            rule = f"max_seqlen_{side}={longest} must cover each sequence of cu_seqlens_{side}"
            require(room <= longest, rule, offsets)
        if lens is not None and not (offsets is None and _plainly_within(lens, longest)):
            limit = longest if offsets is None else f"the room that cu_seqlens_{side} leaves"
            rule = f"{side}_lens must lie between 0 and {limit}"
            require((lens >= 0) & (lens <= room), rule, lens)
    if (table := tensors.page_table) is not None and tensors.kv_lens is not None:
        size = tensors.k.shape[2]
        starts = torch.arange(table.shape[1], device=table.device) * size
        valid = ((table >= 0) & (table < len(tensors.k))) | (starts >= tensors.kv_lens[:, None])
        if (left := look_back(problem)) is not None:
            queries = token_counts(problem.q_len, tensors.q_lens, tensors.cu_seqlens_q)
            first_seen = tensors.kv_lens - queries - left
            valid |= (table == -1) & (starts + size <= first_seen[:, None])
        rule = f"page_table must name pages from 0 to {len(tensors.k) - 1} as far as kv_lens reach"
        require(valid, rule + ", or hold -1 behind the window" * (left is not None), table)
    if (descale := tensors.descale) is not None:
        valid = (descale > 0) & (descale < torch.inf)
        require(valid, "descale must hold positive, finite scales", descale)


def look_back(problem: Problem) -> int | None:
    """The window's left bound, if there can be keys behind the first query's."""
    return problem.left if problem.align == "bottom_right" else None


def token_counts(longest: int, lens: Tensor | None, offsets: Tensor | None) -> Tensor | int:
    """How many queries, or how many keys, each sequence has."""
    if lens is not None:
        return lens
    return longest if offsets is None else offsets.diff()


def _plainly_within(lens: Tensor, longest: int) -> bool:
    """For a few lengths, Python takes a tenth of the time of torch's operators."""
    is_few = is_readable(lens) and len(lens) <= 256
    return is_few and all(0 <= n <= longest for n in lens.tolist())
