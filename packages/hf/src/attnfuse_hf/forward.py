"""transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from attnfuse_core import UnsupportedError
from attnfuse_core.contents import is_readable, require
from attnfuse_hf.beams import attend_by_sequence, count_beams
from attnfuse_hf.held import cache_view_behind
from attnfuse_hf.lazy_mask import LazyMask, Visibility
from attnfuse_hf.pages import PagedStep
from attnfuse_hf.torch_private import is_collecting_weights
from attnfuse_hf.versions import installed
from attnfuse_ops import attention, attention_weights

# An older model would ignore `cache=`, and so forget every token.
_MODELS_TAKE_CACHE = installed() >= (5, 24)

# Models pass on all their keywords, and we ignore most. These would change the result.
REFUSED = {
    "head_mask": "it does not scale the weights of each head",
    "block_indices": "it does not attend to a sparse selection of blocks",
    "sinks": "it takes one sink for each head, not for each token",
    "block_table": "it reads pages only under transformers' continuous batching",
}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    output_attentions: bool | None = None,
    paged_step: PagedStep | None = None,
    **rest: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [B, H, S, D] and gives [B, S, H, D], with the weights if they are asked for.

    As in eager attention, a mask alone decides what is visible. `is_causal` and `sliding_window`
    are used only if there is no mask.
    """
    for name, reason in REFUSED.items():
        if rest.get(name) is not None and rest[name] is not False:
            raise UnsupportedError(f"attn_implementation='attnfuse' can't honour {name}: {reason}")
    if not _MODELS_TAKE_CACHE and isinstance(rest.get("cache"), Cache):
        raise TypeError("before transformers 5.24, a model takes `cache` as `past_key_values`")
    output_attentions = output_attentions or is_collecting_weights()
    bias, pages = position_bias, None
    if paged_step is not None:
        sliding_window, pages = paged_step.sliding_window, paged_step.pages_for(key, value)
    if isinstance(attention_mask, LazyMask) and attention_mask.is_touched():
        attention_mask = attention_mask.tensor()
    if isinstance(attention_mask, LazyMask):
        seen = attention_mask.visibility
    elif attention_mask is None:
        # A causal model always has a mask from us, so a layer that says nothing is not causal.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        seen = Visibility(bool(causal), _window(sliding_window))
    elif attention_mask.dim() < 3:
        got = tuple(attention_mask.shape)
        raise ValueError(f"attention_mask must broadcast to [B, H, Sq, Skv] by now, got {got}")
    elif attention_mask.dtype == torch.bool:
        seen = Visibility(False, mask=attention_mask)
    else:
        seen = Visibility(False)
        bias = attention_mask if bias is None else bias + attention_mask

    mask, kv_lens, q_offsets, k_offsets = [
        None if x is None else x.to(query.device)  # A model may be spread over several devices.
        for x in (seen.mask, seen.kv_lens, cu_seq_lens_q, cu_seq_lens_k)
    ]
    kv_len, is_packed = seen.kv_len, q_offsets is not None or k_offsets is not None
    if indices is not None:
        chosen = _chosen_keys(indices, query.shape[1], key.shape[2])
        mask = chosen if mask is None else mask & chosen
    options: dict[str, Any] = {
        "scale": scaling,
        "causal": seen.causal,
        "window": seen.window,
        "align": seen.align,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
    }
    held = None if output_attentions else cache_view_behind(key, value, seen)
    if held is not None and not is_packed:
        options.update(held.keywords(mask, bias))
        return attention(query.transpose(1, 2), layout="bshd", **options), None
    if kv_lens is not None and is_readable(kv_lens):
        kv_len, kv_lens = kv_lens.tolist()[0], None
    room = key.shape[2]
    if kv_len is not None:
        key, value = key.narrow(2, 0, kv_len), value.narrow(2, 0, kv_len)
        mask = None if mask is None else mask[..., :kv_len]
        bias = None if bias is None else bias[..., :kv_len]
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if seen.cu_seqlens is not None and not is_packed:
        q_offsets = k_offsets = seen.cu_seqlens.to(q.device)
        is_packed = bias is None and not output_attentions
        if not is_packed:
            mask = _same_sequence(q_offsets, *q.shape[:2])
    if not is_packed:
        options.update(bias=bias, mask=mask, kv_lens=kv_lens)
        if output_attentions:
            return _through_weights(q, k, v, room, options)
        if (beams := count_beams(q, key, value, options)) > 1:
            return attend_by_sequence(q, k, v, beams, options), None
        return attention(q, k, v, layout="bshd", **options), None
    if mask is not None or bias is not None or kv_lens is not None:
        raise UnsupportedError(
            "attn_implementation='attnfuse' can't honour cu_seq_lens_q and cu_seq_lens_k together "
            "with padding, a custom mask, a position bias or a cache of fixed size"
        )
    if output_attentions:
        if pages is not None:
            raise UnsupportedError("continuous batching can't give output_attentions")
        options["mask"] = _same_sequence(_shared_offsets(q_offsets, k_offsets, q, k), *q.shape[:2])
        return _through_weights(q, k, v, room, options)
    if pages is None:
        options.update(k=k.flatten(0, 1), v=v.flatten(0, 1), cu_seqlens_kv=k_offsets)
    else:
        options.update(pages._asdict())
    options.update(max_seqlen_q=_longest(max_length_q, q), max_seqlen_kv=_longest(max_length_k, k))
    out = attention(q.flatten(0, 1), layout="thd", cu_seqlens_q=q_offsets, **options)
    return out.unflatten(0, q.shape[:2]), None


def _through_weights(
    q: Tensor, k: Tensor, v: Tensor, room: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The output comes from the weights, so they have its dropout, and a gradient of their own."""
    weights = attention_weights(q, k, layout="bshd", **options)
    if room != k.shape[1]:  # As in eager attention, they span the unused end of a cache too.
        weights = torch.nn.functional.pad(weights, (0, room - k.shape[1]))
    groups = weights[..., : k.shape[1]].unflatten(1, (k.shape[2], -1))
    out = torch.einsum("bhgqk,bkhd->bqhgd", groups, v.to(weights.dtype))
    return out.flatten(2, 3).contiguous(), weights


def _shared_offsets(of_q: Tensor | None, of_k: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    """The offsets, which must be equal for a row's diagonal to be each sequence's too."""
    rule = "output_attentions needs cu_seq_lens_q and cu_seq_lens_k to be equal"
    if of_q is None or of_k is None or (of_q.shape, q.shape[1]) != (of_k.shape, k.shape[1]):
        raise UnsupportedError(rule)
    require(of_q == of_k, rule, of_k)
    return of_q


def _window(size: int | tuple[int, int] | None) -> tuple[int | None, int | None] | None:
    """A size counts the query's own key. A pair is FlashAttention's, in which -1 is no bound."""
    if size is None:
        return None
    left, right = size if isinstance(size, (tuple, list)) else (size - 1, size - 1)
    return None if left < 0 else left, None if right < 0 else right


def _chosen_keys(indices: Tensor, heads: int, kv_len: int) -> Tensor:
    """A mask from each query's keys, [B, Sq, K] or [B, groups, Sq, K], in which -1 is no key."""
    if indices.is_floating_point() or indices.dim() not in (3, 4):
        raise UnsupportedError(
            f"attn_implementation='attnfuse' can't honour indices of {indices.dtype} and shape "
            f"{tuple(indices.shape)}: it takes integers, [B, Sq, K] or [B, groups, Sq, K]"
        )
    indices = indices[:, None] if indices.dim() == 3 else indices
    spare = torch.where(indices < 0, kv_len, indices).long()
    chosen = indices.new_zeros((*indices.shape[:3], kv_len + 1), dtype=torch.bool)
    chosen = chosen.scatter(3, spare, True)[..., :kv_len]
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(heads // groups, dim=1)


def _longest(stated: int | Tensor | None, rows: Tensor) -> int | None:
    """Reading a tensor would wait for its device, and no sequence is longer than its row."""
    if isinstance(rows.shape[1], Tensor):  # `jit.trace` would keep the example's length.
        return None
    return rows.shape[1] if stated is None or isinstance(stated, Tensor) else stated


def _same_sequence(offsets: Tensor, batch: int, length: int) -> Tensor:
    """A [B, 1, S, S] mask that keeps packed sequences apart, for use beside a position bias.

    The bias is indexed by position in the row, so the rows can't be cut into their sequences.
    """
    tokens = torch.arange(batch * length, device=offsets.device)
    ids = torch.searchsorted(offsets, tokens, right=True).view(batch, 1, length, 1)
    return ids == ids.mT
