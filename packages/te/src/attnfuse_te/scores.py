"""What TE adds to the scores, and the largest of them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core import UnsupportedError, as_bhsd, lse_dtype
from attnfuse_core.layout import with_axes
from attnfuse_te.inputs import Keywords, one_of, tensor

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")

# The β of `max_logit`. It is a power of two, so multiplying by it is exact. A larger one would be
# more accurate at ties, but kernels that fuse `scale * score - peak` overflow once the peak nears
# 2**30.
_SHARPNESS = 2.0**16


def bias_terms(bias_type: str, bias: Any, slopes: Any, scale: float) -> Keywords:
    one_of("core_attention_bias_type", bias_type, _BIAS_TYPES)
    for name, given, takes in (
        ("core_attention_bias", bias, bias_type.endswith("scale_bias")),
        ("alibi_slopes", slopes, bias_type == "alibi"),
    ):
        if given is not None and not takes:
            raise ValueError(f"{name} must be None with core_attention_bias_type={bias_type!r}")
    if bias_type == "no_bias":
        return {}
    if bias_type == "alibi":
        return {"alibi": tensor("alibi_slopes", slopes)}
    bias = tensor("core_attention_bias", bias)
    return {"bias": _times(bias, scale) if bias_type == "pre_scale_bias" else bias}


def checked_softcap(softcap: float) -> float:
    if not 0 <= softcap < torch.inf:
        raise ValueError(f"softcap must be finite and at least 0, got {softcap}")
    return softcap


def capped_with_bias(features: Keywords, cap: float, q: Tensor, k: Tensor) -> Keywords:
    """TE caps a `pre_scale_bias` with the scores. `attention` adds a bias after its own cap."""
    rest = dict(features)
    bias, then = with_axes(rest.pop("bias"), 4), rest.get("score_mod")
    sizes = (*as_bhsd(q, rest["layout"]).shape[:3], as_bhsd(k, rest["layout"]).shape[2])
    if bias.dim() != 4 or any(n != 1 and n != m for n, m in zip(bias.shape, sizes, strict=True)):
        got = tuple(bias.shape)
        raise ValueError(f"core_attention_bias must broadcast to {sizes}, got shape {got}")

    def score_mod(score: Tensor, *at: Tensor) -> Tensor:
        term = bias[tuple([0 if n == 1 else x for n, x in zip(bias.shape, at, strict=True)])]
        capped = cap * torch.tanh((score + term) / cap)
        return capped if then is None else then(capped, *at)

    return rest | {"score_mod": score_mod}


def default_slopes(heads: int, first: int, q: Tensor) -> Tensor:
    """ALiBi's slopes for q's heads, of `heads` in all. Past a power of two, they interleave."""
    power = 1 << (heads.bit_length() - 1)
    head = torch.arange(first, first + q.shape[-2], dtype=lse_dtype(q.dtype), device=q.device)
    steps = torch.where(head < power, head + 1, head - power + 0.5)
    return torch.exp2(steps * (-8 / power))


def check_score_mod(score_mod: Any) -> None:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be callable, got {type(score_mod).__name__}")
    if torch.compiler.is_compiling():  # Tracing the call reports a wrong signature.
        return
    try:
        inspect.signature(score_mod).bind(*range(5))
    except TypeError:
        raise UnsupportedError(
            "score_mod must take (score, batch, head, q_index, kv_index), as FlexAttention's does: "
            "a callback that builds a cuDNN graph is not supported"
        ) from None


def max_logit(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, features: Keywords
) -> Tensor:
    """The largest visible score of each head, from a second fused pass.

    log Σ exp(βs) / β is the largest s, plus at most log(n) / β where n scores tie for it.
    """
    sharp = {name: x for name, x in features.items() if name not in ("sinks", "dropout", "seed")}
    sharp["scale"] = features["scale"] * _SHARPNESS
    if "softcap" in features:
        sharp["softcap"] = features["softcap"] * _SHARPNESS
    for name in ("bias", "alibi"):
        if name in features:
            sharp[name] = _times(features[name], _SHARPNESS)
    if (score_mod := features.get("score_mod")) is not None:
        sharp["score_mod"] = lambda s, b, h, i, j: (
            score_mod(s / _SHARPNESS, b, h, i, j) * _SHARPNESS
        )
    _, lse = attend(q, k, v, **sharp, return_lse=True)
    rows = lse.movedim(-2, 0).flatten(1)
    return pad(rows, (0, 1), value=-torch.inf).amax(dim=1) / _SHARPNESS


def _times(x: Tensor, factor: float) -> Tensor:
    """In the dtype that scores have: 16 bits would round the product, or overflow."""
    return x.to(lse_dtype(x.dtype)) * factor
