"""The records that a call travels in. Their fields and defaults are those of the ops' schemas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Tensors(NamedTuple):
    """Every tensor of one call, as the caller gave it: any strides, broadcasts not expanded."""

    q: Tensor
    k: Tensor
    v: Tensor
    # Several, added in order, so that nobody has to build their [B, Hq, Sq, Skv] sum.
    biases: Sequence[Tensor] = ()
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    q_lens: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    # [B, pages a sequence]. k and v are then pools, [pages, Hkv, page size, D] in every layout.
    page_table: Tensor | None = None
    # A 0-dim int64 on q's device, which keys the dropout mask.
    seed: Tensor | None = None

    def flattened(self) -> tuple[Any, ...]:
        """Each field's tensor or None, with None for the biases, and then the biases one by one."""
        return (*self[:3], None, *self[4:], *self.biases)

    @classmethod
    def unflattened(cls, flat: Sequence[Any]) -> "Tensors":
        count = len(cls._fields)
        return cls(*flat[:count])._replace(biases=flat[count:])

    def differentiable(self) -> dict[str, Tensor]:
        """The inputs that have a gradient, by name: q, k, v, alibi, sinks, bias0, bias1..."""
        named = {"q": self.q, "k": self.k, "v": self.v, "alibi": self.alibi, "sinks": self.sinks}
        named.update({f"bias{index}": bias for index, bias in enumerate(self.biases)})
        return {name: tensor for name, tensor in named.items() if tensor is not None}


class Options(NamedTuple):
    """Everything else about one call, unchecked. Under tracing, its integers may be symbolic."""

    layout: str = "bhsd"
    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    align: str = "bottom_right"
    softcap: float | None = None
    dropout: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    # If set, a False in `mask` hides nothing. It resets the score to 0 once this many biases are
    # in, and a later bias supplies its value: that is `masked_fill` with a finite number, exactly.
    reset_after: int | None = None
    return_lse: bool = False
    backend: str | None = None
    # Autograd fills these in, and hands them on to backward: the comma-separated keys of
    # `Tensors.differentiable` that need gradients, and whether torch's deterministic mode is on.
    gradients: str = ""
    deterministic: bool = False
    # "flash" leaves backward to the FlashAttention-2 in torch, whichever backend ran forward.
    backward: str | None = None


class Outputs(NamedTuple):
    """What forward returns."""

    out: Tensor
    lse: Tensor


Gradients = dict[str, Tensor]
"""Keyed like `Tensors.differentiable`; each has its input's shape and dtype."""
