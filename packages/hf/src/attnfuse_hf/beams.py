"""Cross-attention under beam search, where all beams of a sequence have the same keys."""

import itertools
from typing import Any

from torch import Tensor

from attnfuse_ops import attention

# Keys or values with this attribute come in runs of that many equal rows.
_BEAMS = "attnfuse_beams"


def mark_beams(x: Tensor, origins: list[int]) -> None:
    """Rows of `x` that have the same origin are equal."""
    runs = {len([*run]) for _, run in itertools.groupby(origins)}
    if len(runs) == 1:
        setattr(x, _BEAMS, runs.pop())


def count_beams(q: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> int:
    """How many rows in a run may read one row's keys. `q` is [B, Sq, H, D]."""
    beams: int = getattr(key, _BEAMS, 1)
    if beams == 1 or getattr(value, _BEAMS, 1) != beams or q.shape[:2] != (len(key), 1):
        return 1
    heeds_positions = options["causal"] or options["window"] or options["kv_lens"] is not None
    return 1 if heeds_positions or key.requires_grad or value.requires_grad else beams


def attend_by_sequence(
    q: Tensor, k: Tensor, v: Tensor, beams: int, options: dict[str, Any]
) -> Tensor:
    """A sequence's beams become its queries, so that its keys are read once. All are "bshd"."""
    for name in ("mask", "bias"):
        if (x := options[name]) is not None and x.dim() == 4 and len(x) > 1:
            options[name] = x.squeeze(2).unflatten(0, (-1, beams)).transpose(1, 2)
    q = q.squeeze(1).unflatten(0, (-1, beams))
    out: Tensor = attention(q, k[::beams], v[::beams], layout="bshd", **options)
    return out.flatten(0, 1).unsqueeze(1)
