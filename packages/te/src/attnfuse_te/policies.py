"""TE's `thd_attention_policies`: packed sequences that differ in their mask type or window."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core import require
from attnfuse_core.validation import check_integers
from attnfuse_te import masks, padding
from attnfuse_te.dropout import seeded_attention
from attnfuse_te.inputs import Keywords, tensor
from attnfuse_te.padding import Offsets

_NAME = "thd_attention_policies"
_REQUIRED = ("sequence_ids", "mask_type", "window_size")
_KEYS = (*_REQUIRED, "bottom_right_diagonal")


class Policy(NamedTuple):
    chosen: Tensor  # [B]: 1 for each sequence that follows it, and 0 for the others
    band: Keywords


def policies_of(given: Any, cu_seqlens: Tensor, diagonal: bool | None) -> list[Policy]:
    """Checks TE's list of dicts. `diagonal` serves those that set no `bottom_right_diagonal`."""
    if not isinstance(given, list) or not given:
        raise ValueError(f"{_NAME} must be a list of one dict or more, got {given!r}")
    batch = torch.arange(cu_seqlens.shape[0] - 1, device=cu_seqlens.device)
    policies = [_policy_of(x, batch, diagonal) for x in given]
    counts = torch.stack([x.chosen for x in policies]).sum(dim=0)
    require(counts == 1, f"{_NAME} must count each sequence once in its sequence_ids", counts)
    return policies


def attend(
    policies: list[Policy], q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None = None, **call: Any
) -> Any:
    """One call for each policy, in which the others' sequences are gaps, whose outputs are zeros.

    A call for `lse` comes from `max_logit`, which needs no order, so those are laid end to end.
    """
    results = []
    for number, policy in enumerate(policies):
        queries, keys = (_only(policy.chosen, side, call) for side in ("q", "kv"))
        pads = padding.from_packing(queries, keys, q, k, gaps=True, ranks=1)
        *tensors, own = pads.sort(q, k, v, call | policy.band)
        own["seed"] = None if seed is None else seed ^ number
        result = seeded_attention(*tensors, **own)
        results.append(result[1] if "return_lse" in call else pads.restore(result))
    if "return_lse" in call:
        return None, torch.cat(results, dim=-1)
    return sum(results[1:], results[0])


def _policy_of(given: Any, batch: Tensor, diagonal: bool | None) -> Policy:
    if not isinstance(given, dict):
        raise TypeError(f"{_NAME} must hold dicts, got {type(given).__name__}")
    if any(key not in given for key in _REQUIRED) or any(key not in _KEYS for key in given):
        raise ValueError(
            f"each of {_NAME} must have {_REQUIRED}, and may have {_KEYS[-1]!r}, got {list(given)}"
        )
    mask_type = masks.mask_type_of(given["mask_type"])
    if "padding" not in mask_type:
        raise ValueError(f"{_NAME} needs padding mask types, got {mask_type!r}")
    ids = tensor("sequence_ids", given["sequence_ids"])
    check_integers("sequence_ids", ids)
    require((ids >= 0) & (ids < batch.shape[0]), "sequence_ids must lie within the batch", ids)
    window, own = masks.window_of(mask_type, given["window_size"]), given.get(_KEYS[-1])
    band = masks.band(mask_type, window, diagonal if own is None else own, cached=False)
    return Policy((ids.reshape(-1, 1) == batch).sum(dim=0), band)


def _only(chosen: Tensor, side: str, call: Keywords) -> Offsets:
    starts = call[f"cu_seqlens_{side}"]
    offsets = pad(starts.diff() * chosen, (1, 0)).cumsum(0, dtype=starts.dtype)
    return Offsets(side, offsets, starts, call[f"max_seqlen_{side}"])
