"""What flash-attn's documentation says of one sequence, in float64, with no code of attnfuse's."""

import torch

SLOPES = torch.tensor([[0.5, 0.25, 0.125, 0.0625], [0.1, 0.2, 0.3, 0.4], [0.0, 1.0, 0.0, 1.0]])
SCORES = {
    "plain": {},
    "softmax_scale": {"softmax_scale": 0.7},
    "causal": {"causal": True},
    "window": {"window_size": (3, 2)},
    "left_window": {"window_size": [4, -1]},
    "right_window": {"window_size": (-1, 1)},
    "causal_overrides_right": {"causal": True, "window_size": (5, 5)},
    "softcap": {"softcap": 1.5},
    "negative_softcap": {"softcap": -1.0},
    "alibi": {"alibi_slopes": SLOPES[0]},
    "alibi_by_sequence": {"alibi_slopes": SLOPES, "causal": True},
}


def attend(q, k, v, b, softmax_scale=None, causal=False, window_size=(-1, -1), **more):
    """Takes the [S, H, D] tensors of sequence b. Returns the output, and lse as [H, S]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).double() for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or q.shape[-1] ** -0.5)
    if (cap := more.get("softcap", 0)) > 0:
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if (slopes := more.get("alibi_slopes")) is not None:
        scores = scores - (slopes if slopes.dim() == 1 else slopes[b])[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if chunk := more.get("attention_chunk"):
        keys = torch.arange(len(k))
        seen &= keys // chunk == (keys - ahead) // chunk
    sees_any = seen.any(dim=-1)
    scores = scores.masked_fill(~seen & sees_any[:, None], -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1) * sees_any[:, None], v)
    return out.to(q.dtype), scores.logsumexp(-1).where(sees_any, torch.inf).float()


def angles(positions, pairs):
    return torch.arange(positions)[:, None] * 0.7 ** torch.arange(pairs)


def turn(x, angle, interleaved):
    """x is [S, H, D] and `angle` [S, pairs]. Each pair is a complex number."""
    pairs = torch.arange(angle.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angle[:, None])
    return x.index_copy(2, real, turned.real).index_copy(2, imaginary, turned.imag)
