"""TE's environment switches. Every call reads them, compiled or not."""

import sys
from collections.abc import Collection

import torch
from torch import Tensor

from attnfuse_core import Trait, UnsupportedError
from attnfuse_core.call import ruling_out
from attnfuse_ops import explain, installed_backends
from attnfuse_te import environment
from attnfuse_te.inputs import Keywords

_PLAIN = ("layout", "scale", "causal", "window", "align", "backend")
_FLASH_HEAD_DIM = 192  # Wider heads train only on the GPUs with the most shared memory.


def backend_features(q: Tensor, deterministic: bool) -> Keywords:
    """`deterministic` asks for repeatable gradients without torch's own mode."""
    versions = [_is_on(f"NVTE_FLASH_ATTN_V{version}") for version in (2, 3, 4)]
    flash, fused = _is_on("NVTE_FLASH_ATTN") and any(versions), _is_on("NVTE_FUSED_ATTN")
    # Kernels that use atomics are deterministic only under torch's mode. The others always are.
    repeats = not (deterministic and q.is_cuda and torch.is_grad_enabled())
    repeats = repeats or torch.are_deterministic_algorithms_enabled()
    unfused = _is_on("NVTE_UNFUSED_ATTN")
    counterparts = {"cudnn": fused, "triton": flash, "sdpa": flash and versions[0]}
    counterparts["fa4"] = flash and versions[2]

    def is_allowed(name: str, traits: Collection[Trait]) -> bool:
        """A fused kernel that TE has no switch for is on if either of TE's fused ones is."""
        is_on = unfused if Trait.QUADRATIC in traits else counterparts.get(name, flash or fused)
        return is_on and (repeats or Trait.UNORDERED_SUMS not in traits)

    backends = installed_backends()
    ruled_out = [name for name, x in backends.items() if not is_allowed(name, x.SUPPORT.traits)]
    if ruled_out and len(ruled_out) == len(backends):
        raise UnsupportedError(
            "NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN leave no backend switched on"
        )
    return {"backend": ruling_out(ruled_out)} if ruled_out else {}


def wants_flash_backward(q: Tensor, k: Tensor, v: Tensor, call: Keywords) -> bool:
    """As in TE, the switch applies only to the calls that FlashAttention-2 takes."""
    if not _is_on("NVTE_FUSED_ATTN_USE_FAv2_BWD", default=0) or not _is_on("NVTE_FUSED_ATTN"):
        return False
    plain = all(name in _PLAIN for name in call) and call["window"] == (None, None)
    tokens = call["layout"].find("s")
    return (
        plain
        and (not call["causal"] or q.shape[tokens] == k.shape[tokens])
        and max(q.shape[-1], v.shape[-1]) <= _FLASH_HEAD_DIM
        and (q.is_cpu or (q.is_cuda and q.element_size() == 2))
    )


def wants_determinism() -> bool:
    return not _is_on("NVTE_ALLOW_NONDETERMINISTIC_ALGO")


def is_debugging() -> bool:
    return not torch.compiler.is_compiling() and _is_on("NVTE_DEBUG", default=0)


def log_choice(who: str, q: Tensor, k: Tensor, v: Tensor, features: Keywords) -> None:
    """Level 1 names the backend, and level 2 adds why the others refuse."""
    if level := _number("NVTE_DEBUG_LEVEL", default=0):
        choice = explain(q, k, v, **{name: x for name, x in features.items() if name != "seed"})
        text = str(choice) if level > 1 else f"runs on {choice.backend}"
        print(f"DotProductAttention {who} {text}", file=sys.stderr)


def _is_on(name: str, default: int = 1) -> bool:
    return _number(name, default) != 0


def _number(name: str, default: int) -> int:
    text = getattr(environment, name)
    if text and not text.isdigit():
        raise ValueError(f"{name} must be a whole number, such as 0 or 1, got {text!r}")
    return int(text) if text else default
