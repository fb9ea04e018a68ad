"""Where a batch's tokens lie, in the terms of `attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core import require
from attnfuse_flash.conventions import check_integer_shape, check_shape, pool_of
from attnfuse_ops.runtime.arguments import as_type


class Batch(NamedTuple):
    """`attention`'s layout and lengths, and the order in which it must get packed tokens.

    Kernels need packed sequences end to end, so the tokens that a caller leaves unused go last.
    """

    call: dict[str, Any]
    q_order: Tensor | None = None
    kv_order: Tensor | None = None

    def queries(self, x: Tensor, axis: int = 0) -> Tensor:
        return _taken(x, self.q_order, axis)

    def keys(self, name: str, x: Tensor) -> Tensor:
        if self.call.get("page_table") is not None:
            return pool_of(name, x)
        return _taken(x, self.kv_order)

    def restored_queries(self, x: Tensor, axis: int = 0) -> Tensor:
        return x if self.q_order is None else _taken(x, self.q_order.argsort(), axis)

    def restored_keys(self, x: Tensor) -> Tensor:
        return x if self.kv_order is None else _taken(x, self.kv_order.argsort())


def padded(seqused_q: Tensor | None = None, seqused_k: Tensor | None = None) -> Batch:
    return Batch({"layout": "bshd", "q_lens": seqused_q, "kv_lens": seqused_k})


def packed(
    q: Tensor,
    k: Tensor,
    cu_seqlens: tuple[Any, Any],
    max_seqlens: tuple[Any, Any],
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Batch:
    """Each pair is the queries' and the keys'. A sequence uses its tokens `leftpad:seqused`."""
    (of_q, of_k), (longest_q, longest_k) = cu_seqlens, max_seqlens
    of_q, q_order = _used_first("q", q, of_q, None, seqused_q)
    call: dict[str, Any] = {"layout": "thd", "cu_seqlens_q": of_q, "max_seqlen_q": longest_q}
    if block_table is None:
        of_k, kv_order = _used_first("k", k, of_k, leftpad_k, seqused_k)
        return Batch(call | {"cu_seqlens_kv": of_k, "max_seqlen_kv": longest_k}, q_order, kv_order)
    check_shape("block_table", block_table, "batch, blocks")
    check_shape("cu_seqlens_k", of_k, "batch + 1")
    room = block_table.shape[1] * pool_of("k", k).shape[2]
    call["max_seqlen_kv"] = min(as_type("max_seqlen_k", longest_k, int), room)
    call |= {"page_table": block_table, "kv_lens": of_k.diff() if seqused_k is None else seqused_k}
    return Batch(call if leftpad_k is None else call | {"kv_starts": leftpad_k}, q_order)


def locate(name: str, cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its position in that, and whether it is in one at all.

    A token past the last sequence is given that sequence's position 0.
    """
    check_shape(name, cu_seqlens, "batch + 1")
    tokens = torch.arange(total, device=cu_seqlens.device)
    # Counts the sequences that have ended at each token. ONNX has no `searchsorted`.
    ends = cu_seqlens[1:-1].long()
    ending = tokens.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    sequences, is_real = ending.cumsum(0)[:-1], tokens < cu_seqlens[-1]
    return sequences, (tokens - cu_seqlens[sequences]).where(is_real, 0), is_real


def check_offsets(name: str, cu_seqlens: Tensor, total: int, **sizes: int) -> Tensor:
    """Returns the lengths. This is for offsets that are used before `attention` checks them."""
    check_integer_shape(name, cu_seqlens, "offsets", **sizes)
    lengths = cu_seqlens.diff()
    rule = f"{name} must rise from 0 to at most the number of tokens"
    require((lengths >= 0) & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= total), rule, cu_seqlens)
    return lengths


def _used_first(
    side: str, x: Tensor, cu_seqlens: Tensor, leftpad: Tensor | None, seqused: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The offsets of the tokens in use, and the order that puts those first."""
    if leftpad is None and seqused is None:
        return cu_seqlens, None
    check_shape(side, x, "total, nheads, headdim")
    room = check_offsets(f"cu_seqlens_{side}", cu_seqlens, x.shape[0])
    ends = room if seqused is None else seqused
    starts = torch.zeros_like(room) if leftpad is None else leftpad
    for name, given, most, words in (
        (f"seqused_{side}", ends, room, f"the lengths in cu_seqlens_{side}"),
        (f"leftpad_{side}", starts, ends, "the lengths in use"),
    ):
        check_integer_shape(name, given, "batch", batch=room.shape[0])
        require((given >= 0) & (given <= most), f"{name} must lie between 0 and {words}", given)
    sequences, positions, is_real = locate(f"cu_seqlens_{side}", cu_seqlens, x.shape[0])
    is_used = is_real & (positions >= starts[sequences]) & (positions < ends[sequences])
    offsets = pad(ends - starts, (1, 0)).cumsum(0, dtype=cu_seqlens.dtype)
    return offsets, (~is_used).int().argsort(stable=True)


def _taken(x: Tensor, order: Tensor | None, axis: int = 0) -> Tensor:
    return x if order is None else x.index_select(axis, order)
