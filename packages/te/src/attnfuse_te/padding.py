"""Supports padding at any position in a sequence.

Kernels need right padding. So we sort the real tokens to the front, on the device and with no sync.
The diagonal, windows and ALiBi then count real tokens only.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core.contents import require
from attnfuse_core.layout import with_axes
from attnfuse_core.validation import check_integers
from attnfuse_te.inputs import Keywords, batch_and_length, tensor


class Offsets(NamedTuple):
    """TE's arguments for one side, "q" or "kv"."""

    side: str
    cu_seqlens: Tensor | None
    padded: Tensor | None
    longest: int | None

    def checked(self, why: str) -> Tensor:
        if self.cu_seqlens is None:
            raise ValueError(f"{why} needs cu_seqlens_{self.side}, got None")
        return check_offsets(f"cu_seqlens_{self.side}", self.cu_seqlens)


class Padding(NamedTuple):
    """The lengths to tell `attention`, and the order in which it must then get the tokens."""

    layout: str
    lengths: Keywords
    # Permutations: [B, S], or [T] if packed. None where real tokens come first already.
    q_order: Tensor | None = None
    kv_order: Tensor | None = None

    def sort(
        self, q: Tensor, k: Tensor, v: Tensor, features: Keywords
    ) -> tuple[Tensor, Tensor, Tensor, Keywords]:
        """The call with its real tokens first."""
        features = features | self.lengths
        if self.layout != "thd" and self.q_order is not None:
            # With a cache, the keys of a bias are the cached ones, which hold no padding.
            keys = None if "cache" in features else self.kv_order
            if "bias" in features:
                features["bias"] = _sorted_bias(features["bias"], self.q_order, keys)
            if "score_mod" in features:
                features["score_mod"] = _sorted_score_mod(features["score_mod"], self.q_order, keys)
        k, v = self._take(k, self.kv_order), self._take(v, self.kv_order)
        return self._take(q, self.q_order), k, v, features

    def restore(self, out: Tensor) -> Tensor:
        return out if self.q_order is None else self._take(out, self.q_order.argsort())

    def _take(self, x: Tensor, order: Tensor | None) -> Tensor:
        if order is None:
            return x
        if x.dtype == torch.float8_e4m3fn:  # torch has no gather for it.
            return self._take(x.view(torch.uint8), order).view(x.dtype)
        order = order.T if self.layout == "sbhd" else order
        return x.gather(int(self.layout == "bshd"), order[..., None, None].expand_as(x))


def from_mask(mask: Any, q: Tensor, k: Tensor, layout: str, attention_type: str) -> Padding:
    if isinstance(mask, (tuple, list)) and len(mask) == 2:
        q_lens, q_order = real_tokens(mask[0], q, layout)
        kv_lens, kv_order = real_tokens(mask[1], k, layout)
    elif attention_type == "cross":
        raise ValueError("attention_mask must be a pair, for queries and keys, in cross attention")
    else:
        _hidden(mask, k, layout)
        kv_lens, kv_order = q_lens, q_order = real_tokens(mask, q, layout)
    return Padding(layout, {"q_lens": q_lens, "kv_lens": kv_lens}, q_order, kv_order)


def from_lengths(queries: Offsets, keys: Offsets, layout: str) -> Padding:
    """In a dense format, `cu_seqlens` only sums the lengths of right-padded rows."""
    why = "a padding attn_mask_type with no attention_mask"
    return Padding(layout, {f"{x.side}_lens": x.checked(why).diff() for x in (queries, keys)})


def from_packing(
    queries: Offsets, keys: Offsets, q: Tensor, k: Tensor, gaps: bool, ranks: int
) -> Padding:
    """Closes the gaps between sequences, as TE's `max_seqlen` need not cover them.

    Offsets count the tokens of all `ranks`, and the orders sort those, end to end.
    """
    lengths: Keywords = {}
    orders = []
    for offsets, x in ((queries, q), (keys, k)):
        tight = lengths[f"cu_seqlens_{offsets.side}"] = offsets.checked("qkv_format 'thd'")
        lengths[f"max_seqlen_{offsets.side}"] = offsets.longest
        padded = _checked_padded(offsets, tight, x.shape[0] * ranks, gaps, ranks)
        in_order = ranks == 1 and (offsets.padded is None or not gaps)
        orders.append(None if in_order else _packed_order(tight, padded, x.shape[0], ranks))
    return Padding("thd", lengths, *orders)


def real_tokens(mask: Any, x: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """How many each sequence of x has, and the order that puts them first."""
    hidden = _hidden(mask, x, layout)
    # The sort keys are distinct, so this needs no stable sort, which ONNX lacks.
    keys = torch.arange(hidden.shape[1], device=hidden.device) + hidden.long() * hidden.shape[1]
    return (~hidden).sum(dim=1), keys.argsort()


def boolean(mask: Any) -> Tensor:
    if tensor("attention_mask", mask).dtype != torch.bool:
        raise TypeError(f"attention_mask must be boolean, with True to hide, got {mask.dtype}")
    return mask


def _hidden(mask: Any, x: Tensor, layout: str) -> Tensor:
    batch, length = batch_and_length(x, layout)
    if boolean(mask).dim() != 4 or mask.shape != (batch, 1, 1, length):
        raise ValueError(
            f"attention_mask must have shape [b, 1, 1, s] = {(batch, 1, 1, length)} to mark "
            f"padding, or be a pair of such for queries and keys, got {tuple(mask.shape)}"
        )
    return mask[:, 0, 0]


def _checked_padded(offsets: Offsets, tight: Tensor, tokens: int, gaps: bool, ranks: int) -> Tensor:
    """Where each sequence starts."""
    name, padded = f"cu_seqlens_{offsets.side}", tight
    if offsets.padded is not None:
        name += "_padded"
        padded = check_offsets(name, offsets.padded)
        if padded.shape != tight.shape:
            got = tuple(padded.shape)
            raise ValueError(f"{name} must have shape {tuple(tight.shape)}, got {got}")
        ends = padded[:-1] + tight.diff()
        fits = (padded[:-1] >= 0) & (ends <= padded[1:]) & (ends <= tokens)
        require(fits, f"{name} must leave each sequence its room, within the tokens given", padded)
        if not gaps:
            rule = f"pad_between_seqs is False, but {name} has gaps"
            require(padded[:-1] == tight[:-1], rule, padded)
    if ranks > 1:
        rule = f"with cp_group, {name} must hold multiples of {2 * ranks}, within the tokens given"
        require((padded % (2 * ranks) == 0) & (padded <= tokens), rule, padded)
    return padded


def _packed_order(tight: Tensor, padded: Tensor, tokens: int, ranks: int) -> Tensor:
    """Sorts packed tokens, padding last. Rank r of n has chunks r and 2n-1-r of a sequence."""
    starts = padded.long() // ranks
    token = torch.arange(tokens, device=tight.device)
    sequence = (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
    # One more sequence, of no length, takes the tokens past the end.
    length, room = (pad(x.diff(), (0, 1))[sequence] for x in (tight, starts))
    held, half = token - starts[sequence], room // 2
    rank = torch.arange(ranks, device=tight.device)[:, None]
    position = held + half * torch.where(held < half, rank, 2 * (ranks - 1) - rank)
    real = (held >= 0) & (position < length)
    return (tight[sequence] + position).where(real, tokens * ranks).flatten().argsort(stable=True)


def check_offsets(name: str, x: Any) -> Tensor:
    check_integers(name, tensor(name, x))
    if x.dim() != 1 or x.shape[0] == 0:
        raise ValueError(f"{name} must have shape [b + 1], got {tuple(x.shape)}")
    return x


def _sorted_bias(bias: Tensor, rows: Tensor, keys: Tensor | None) -> Tensor:
    bias = with_axes(bias, 4)
    for axis, order in ((2, rows), (3, keys)):
        if order is None or bias.shape[axis] == 1:
            continue
        batch, length = order.shape
        if bias.dim() != 4 or bias.shape[axis] != length or bias.shape[0] not in (1, batch):
            raise ValueError(
                f"core_attention_bias must broadcast to [b, h, sq, skv], with b = {batch} and "
                f"{'sq' if axis == 2 else 'skv'} = {length}, got shape {tuple(bias.shape)}"
            )
        bias = bias.expand(batch, -1, -1, -1)
        bias = bias.gather(axis, order[:, None, None].movedim(3, axis).expand_as(bias))
    return bias


def _sorted_score_mod(score_mod: Any, rows: Tensor, keys: Tensor | None) -> Any:
    return lambda s, b, h, i, j: score_mod(s, b, h, rows[b, i], j if keys is None else keys[b, j])
