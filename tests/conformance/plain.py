"""Attention as a user would write it: one sequence at a time, in the inputs' dtype, on autograd.

Its error sets each backend's allowance. In float64 it is a second opinion on the reference, with
which it shares only the dropout mask.
"""

import torch


def plain_attention(q, k, v, *, layout, keep=None, **call):
    """Returns (out, lse). `keep` is the dropout mask, [B, Hq, Sq, Skv]."""
    packed = layout == "thd"
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    heads = q.shape[layout.index("h")]
    batch = len(call["cu_seqlens_q"]) - 1 if packed else q.shape[layout.index("b")]
    lse_shape = (heads, len(q)) if packed else (batch, heads, q.shape[layout.index("s")])
    lse = q.new_full(lse_shape, -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))

    def rows(x, b, side):
        """[H, S, D]: a view of the real tokens of sequence b."""
        if side == "kv" and "page_table" in call:
            x = x[call["page_table"][b]].transpose(0, 1).flatten(1, 2)
        elif packed:
            start, end = call[f"cu_seqlens_{side}"][b : b + 2].tolist()
            x = x[start:end].transpose(0, 1)
        else:
            x = x.permute([layout.index(axis) for axis in "bhsd"])[b]
        return x[:, : call[f"{side}_lens"][b]] if f"{side}_lens" in call else x

    if not torch.is_tensor(call.get("mask", q)):
        call["mask"] = call["mask"].to_dense()
    for b in range(batch):
        terms = {"bias": call.get("bias"), "mask": call.get("mask"), "keep": keep}
        terms["late_bias"] = call.get("late_bias")
        terms = {name: _of_sequence(x, b) for name, x in terms.items() if x is not None}
        if "alibi" in call:
            terms["alibi"] = call["alibi"].expand(batch, heads)[b]
        sequence = rows(q, b, "q"), rows(k, b, "kv"), rows(v, b, "kv")
        one_out, one_lse = _one_sequence(*sequence, {**call, **terms}, b)
        rows(out, b, "q").copy_(one_out)
        target = lse[:, call["cu_seqlens_q"][b] :] if packed else lse[b]
        target[:, : one_lse.shape[1]].copy_(one_lse)
    return out, lse


def _of_sequence(term, b):
    term = term[(None,) * (4 - term.dim())]
    return term[b if len(term) > 1 else 0]


def _one_sequence(q, k, v, call, b):
    (heads, q_len, head_dim), kv_len = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
    offset = 0 if call.get("align") == "top_left" else kv_len - q_len
    i = torch.arange(q_len, device=q.device)[:, None] + offset
    j = torch.arange(kv_len, device=q.device)
    left, right = call.get("window", (None, None))

    scores = q @ k.mT * call.get("scale", head_dim**-0.5)
    if "softcap" in call:
        scores = torch.tanh(scores / call["softcap"]) * call["softcap"]
    if "score_mod" in call:
        h = torch.arange(heads, device=q.device)[:, None, None]
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        scores = call["score_mod"](scores, torch.tensor(b, device=q.device), h, i - offset, j)
    if "bias" in call:
        scores = scores + call["bias"][:, :q_len, :kv_len]
    if "reset_after" in call:
        scores = scores.masked_fill(~call.pop("mask")[:, :q_len, :kv_len], 0)
    if "late_bias" in call:
        scores = scores + call["late_bias"][:, :q_len, :kv_len]
    if "alibi" in call:
        scores = scores - call["alibi"][:, None, None] * (i - j).abs()
    if "mask" in call:
        scores = scores.masked_fill(~call["mask"][:, :q_len, :kv_len], -torch.inf)
    if call.get("causal"):
        scores = scores.masked_fill(j > i, -torch.inf)
    if left is not None:
        scores = scores.masked_fill(j < i - left, -torch.inf)
    if right is not None:
        scores = scores.masked_fill(j > i + right, -torch.inf)
    if "sinks" in call:
        scores = torch.cat([scores, call["sinks"][:, None, None].expand(-1, q_len, 1)], dim=-1)

    blind = (scores == -torch.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(blind, 0).to(torch.promote_types(scores.dtype, torch.float32))
    p = scores.softmax(dim=-1).masked_fill(blind, 0)[..., :kv_len].to(q.dtype)
    if "keep" in call:
        p = p * call["keep"][:, :q_len, :kv_len] / (1 - call["dropout"])
    return p @ v, scores.logsumexp(dim=-1).masked_fill(blind[..., 0], -torch.inf)
