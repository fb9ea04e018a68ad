"""The error for a keyword that `attention` lacks. For another library's, it names ours."""

from collections.abc import Collection
from typing import NoReturn

_FROM_SDPA = {
    "attn_mask": "pass a boolean one as mask=, and a float one as bias=",
    "enable_gqa": "leave it out, as k and v may always have fewer heads than q",
    "is_causal": 'pass causal=True, with align="top_left" if q and k differ in length',
}
_FROM_FLASH_ATTN = {
    "alibi_slopes": "pass alibi=",
    "block_table": "pass page_table=, with k and v as [pages, heads, page size, head dim]",
    "cache_batch_idx": "pass slots=, with a KVCache as cache=",
    "cache_seqlens": "pass kv_lens=, or a KVCache as cache=",
    "cu_seqlens_k": "pass cu_seqlens_kv=",
    "deterministic": "call torch.use_deterministic_algorithms(True)",
    "dropout_p": "pass dropout=",
    "learnable_sink": "pass sinks=",
    "max_seqlen_k": "pass max_seqlen_kv=",
    "return_attn_probs": "pass return_lse=True, or call attention_weights for the probabilities",
    "return_softmax_lse": "pass return_lse=",
    "softmax_scale": "pass scale=",
    "window_size": "pass window=(left, right), with None in place of -1",
}


def refuse_keywords(function: str, unknown: Collection[str]) -> NoReturn:
    """Raises Python's own `TypeError` for the first of `unknown`, with advice for each."""
    lines = [f"{function}() got an unexpected keyword argument {next(iter(unknown))!r}."]
    for name in unknown:
        if advice := _FROM_SDPA.get(name) or _FROM_FLASH_ATTN.get(name):
            lines.append(f"For {name}, {advice}.")
    # A caller who only renames these would attend across heads, with no error.
    if any(name in _FROM_FLASH_ATTN for name in unknown):
        lines.append('If the tensors were for flash-attn, pass layout="bshd", or "thd" if packed.')
    raise TypeError(" ".join(lines))
