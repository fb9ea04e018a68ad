"""`attention` and `explain`. Dynamo traces the first, so it only packs its arguments."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Never

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnfuse_core import Options, Tensors
from attnfuse_ops.cache import KVCache, attend_cached, bind_cached, explain_cached
from attnfuse_ops.cache.kv_cache import settings_of, tensors_in
from attnfuse_ops.calls.keywords import refuse_keywords
from attnfuse_ops.library.autograd import bind
from attnfuse_ops.library.route import attend, explain_call
from attnfuse_ops.masks.sparse import SparseMask
from attnfuse_ops.masks.tracing import with_program
from attnfuse_ops.runtime.arguments import check_is_tensor, draw_seed, pack, typed
from attnfuse_ops.runtime.memo import DECLINED, Entry, enter
from attnfuse_ops.runtime.selection import Explanation
from attnfuse_ops.torch_private import get_buffers, is_any_autocast_enabled


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bhsd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi: Tensor | None = None,
    mask: Tensor | SparseMask | None = None,
    sinks: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    page_table: Tensor | None = None,
    cache: KVCache | None = None,
    slots: int | Sequence[int] | Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    descale: tuple[float | Tensor, float | Tensor, float | Tensor] | None = None,
    backward: str | None = None,
    **unknown: Never,
) -> Any:
    """Fused attention, on the fastest backend that takes the call.

    In the shapes below, B is the batch, Hq and Hkv are the numbers of query and KV heads, Sq and
    Skv are the numbers of queries and keys, and D is the head dim.

    Args:
        q, k, v: Queries, keys and values. k and v may have fewer heads than q, and v another
            head dim.
        layout: "bhsd", "bshd", "sbhd", or "thd" for packed sequences. The output has it too.
        scale: Multiplies q·k. By default 1/sqrt(q's head dim).
        causal: Hides the keys past each query's diagonal.
        window: (left, right): how many keys before and after its diagonal a query sees, both
            inclusive. None on a side is unbounded.
        align: Where the diagonal of `causal`, `window` and `alibi` sits when there are not as
            many queries as keys: "bottom_right" or "top_left".
        softcap: Caps scores to `softcap * tanh(score / softcap)`, before any bias or mask.
        bias: Added to the scores; broadcasts to [B, Hq, Sq, Skv]. -inf hides a key.
        alibi: Slopes, [Hq] or [B, Hq], for a penalty on the distance from the diagonal.
        mask: Boolean, True keeps; broadcasts to [B, Hq, Sq, Skv]. Kernels skip what a
            `SparseMask` hides.
        sinks: [Hq] logits that join the softmax's denominator.
        q_lens, kv_lens: [B] real lengths of right-padded sequences.
        cu_seqlens_q, cu_seqlens_kv: [B + 1] offsets of packed sequences.
        max_seqlen_q, max_seqlen_kv: Bounds on the longest packed sequence. Without them, a call
            on a GPU waits for the device.
        page_table: [B, pages] page numbers, for inference. k and v are then pools of shape
            [pages, Hkv, page size, D] in every layout, and `kv_lens` is required. An entry may be
            -1 if its page lies wholly behind the first query's window.
        cache: A `KVCache`. The call appends k and v to it, and attends over all that it holds.
        slots: [B] distinct slots of the cache, which the batch's sequences extend. By default the
            first B. A tensor, a sequence of ints, or an int for a batch of one.
        dropout: The probability of dropping each attention weight.
        return_lse: Also returns the natural log of each softmax denominator: [B, Hq, Sq], or
            [Hq, tokens] when packed, in float32 (float64 for float64 inputs).
        backend: Forces a backend, which raises `UnsupportedError` rather than fall back. Several,
            joined by commas, are tried in order, and a minus before a name rules that one out.
        score_mod: `(score, batch, head, q_idx, kv_idx) -> score`, as for FlexAttention. It acts
            after `scale` and `softcap`, and before any bias or mask.
        descale: The scales of float8_e4m3fn q, k and v, each a float or a one-element tensor. The
            output is bfloat16, or autocast's dtype. Or, under a float q, those of int8 or
            float8_e4m3fn k and v, which may have one for each token and head. For inference.
        backward: "flash" takes gradients from the FlashAttention-2 in torch, whichever backend
            runs forward, or on a CPU from torch's CPU kernel. It takes only dense layouts, grouped
            heads, causal masking and head dims up to 256.

    Returns:
        The output, or `(out, lse)`. A query that sees no key gives zeros.

    Raises:
        ValueError, TypeError: For bad input. The message names the argument.
    """
    if unknown:
        refuse_keywords("attention", unknown)
    is_eager = not is_dynamo_compiling()
    state: Any = None if cache is None else ()
    if is_eager and isinstance(cache, KVCache):  # The memo reads only tensors and plain values.
        state = tensors_in(get_buffers(cache)), settings_of(cache)
    # In the order of `_PARAMETERS`. A dict would cost a small call a tenth of its time.
    given = (
        q, k, v, layout, scale, causal, window, align, softcap, bias, alibi, mask, sinks, q_lens,
        kv_lens, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, page_table, state, slots,
        dropout, return_lse, backend, score_mod, descale, backward,
    )  # fmt: skip
    if not is_eager or (outputs := enter(_bind, given)) is None:
        seed = draw_seed(q.device) if dropout and isinstance(q, Tensor) else None
        call = _packed(dict(zip(_PARAMETERS, given, strict=True), seed=seed))
        outputs = (
            attend(*call) if cache is None and slots is None else attend_cached(cache, slots, *call)
        )
    return outputs if return_lse else outputs[0]


_PARAMETERS = tuple(inspect.signature(attention).parameters)[:-1]  # all but `unknown`


def check_keywords(function: str, given: Iterable[str]) -> None:
    """For a function that takes `attention`'s keywords."""
    if unknown := [name for name in given if name not in _PARAMETERS[len("qkv") :]]:
        refuse_keywords(function, unknown)


def _bind(*given: Any) -> Entry:
    """A warm call skips packing too, unless that makes tensors, such as a seed or a cast copy."""
    arguments = dict(zip(_PARAMETERS, given, strict=True))
    has_more = any(arguments[x] is not None for x in ("score_mod", "descale"))
    may_drop = isinstance(arguments["dropout"], Tensor) or arguments["dropout"]
    if has_more or may_drop or is_any_autocast_enabled():
        return DECLINED
    if (state := arguments["cache"]) is not None or arguments["slots"] is not None:
        return bind_cached(state, arguments["slots"], *_packed(arguments))
    entry = bind(*_packed(arguments))
    return DECLINED if entry.lengths is None else entry


def _packed(arguments: dict[str, Any]) -> tuple[Tensors, Options]:
    arguments.pop("cache", None)
    arguments.pop("slots", None)
    if isinstance(arguments.get("mask"), SparseMask):
        arguments.update(arguments.pop("mask")._arguments())
    tensors, options = pack(arguments)
    return (tensors, options) if options.score_mod is None else with_program(tensors, options)


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """Says which backend `attention` would use for the same arguments, and why others refuse.

    It leaves torch's generator as it was, and runs a kernel only for a check at first use.
    """
    check_keywords("explain", arguments)
    cache, slots = arguments.get("cache"), arguments.get("slots")
    given = {"q": q, "k": k, "v": v, **arguments}
    check_is_tensor("q", q)
    tensors, options = _packed(
        given | {"seed": torch.empty((), dtype=torch.int64, device=q.device)}
    )
    options = typed(tensors, options)
    if cache is None and slots is None:
        return explain_call(tensors, options)
    return explain_cached(cache, slots, tensors, options)
