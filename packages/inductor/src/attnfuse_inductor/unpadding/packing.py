"""Which tokens of one batch are computed, and the steps that move or mix them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_inductor.decoding.causality import BLIND, HIDDEN
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens.rules import ATTENTION

BATCH, TOKENS = "batch", "tokens"


class Layout(NamedTuple):
    """Where a tensor has the two axes. One without `BATCH` is the same for every row."""

    split: tuple[int | str, ...]  # its shape, with each of the axes as a dim of its own
    packed: tuple[int, ...]  # its shape for one row, with -1 for the dim that has the tokens
    padded: tuple[tuple[int | str, ...], ...]  # the factors of each of its sizes

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.split.index(x) for x in (BATCH, TOKENS) if x in self.split)

    @property
    def features(self) -> list[int]:
        return [x for x in self.split if isinstance(x, int)]

    @property
    def packed_axis(self) -> int:
        return [x for x in self.split if x != BATCH].index(TOKENS)


class Terms(NamedTuple):
    """What decides the keys that one attention's queries see."""

    mask: Tensor | None
    biases: Sequence[Tensor]
    reset_after: int | None
    is_banded: bool  # It is causal, or has a window or ALiBi.


class Packing:
    """Keeps the real tokens, and the padded ones that the model reads, as a pooler may."""

    def __init__(self, real: Tensor) -> None:
        self.real, self.kept = real, real.clone()
        self._sizes: dict[int | str, int] = {BATCH: real.shape[0], TOKENS: real.shape[1]}

    def keep_picked(self, layout: Layout, pick: Callable[..., Tensor], *args: Any) -> None:
        """Keeps the tokens that `pick(x, *args)` takes from a tensor x."""
        numbers = torch.arange(self.real.numel(), device=self.real.device)
        numbers = numbers.view(*self.real.shape, *[1] * len(layout.features))
        x = self._laid_out(numbers.expand(-1, -1, *layout.features), layout)
        self.kept.view(-1)[pick(x, *args).flatten()] = True

    def keep_gated(self, layout: Layout, gate: Tensor, passes_if: bool) -> None:
        """Keeps the tokens that a product or a `where` lets through."""
        if gate.requires_grad:
            raise Refusal("the gradient of its pooling's weights depends on padded tokens")
        passes = (gate.bool() == passes_if).expand(self._padded_shape(layout))
        self.kept |= self._by_token(passes, layout).reshape(*self.real.shape, -1).any(-1)

    def close(self, attentions: Sequence[Terms]) -> None:
        """Checks that no real token sees padding, and settles which tokens are kept."""
        for terms in attentions:
            sees_padding, is_blind = self._sight(terms)
            if (sees_padding & self.real).any():
                raise Refusal("its attention lets real tokens see padded ones")
            # Under a finite mask, a query that sees no key takes the mean of them all.
            self.kept |= ((sees_padding | is_blind) & self.kept).any(1, keepdim=True)
        self.are_plain = [*map(self._is_plain, attentions)]
        self.indices = self.kept.flatten().nonzero().squeeze(1)
        lengths = self.kept.sum(1)
        self.offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        self.longest = int(lengths.max())

    def pack(self, x: Tensor, layout: Layout) -> Tensor:
        x = self._by_token(x, layout)
        if BATCH in layout.split:
            x = x.flatten(0, 1).index_select(0, self.indices)
        else:
            x = x[0].index_select(0, self.indices % self._sizes[TOKENS])
        return x.movedim(0, layout.packed_axis).reshape(layout.packed)

    def unpack(self, x: Tensor, layout: Layout) -> Tensor:
        """With zeros for the tokens that are not kept."""
        sizes = [n if isinstance(n, int) else -1 for n in layout.split if n != BATCH]
        x = x.reshape(sizes).movedim(layout.packed_axis, 0)
        padded = x.new_zeros(self.real.numel(), *layout.features).index_put_([self.indices], x)
        return self._laid_out(padded.unflatten(0, self.real.shape), layout)

    def zero_padding(self, x: Tensor, layout: Layout) -> Tensor:
        real = self.real.view(*self.real.shape, *[1] * len(layout.features))
        x = self._by_token(x, layout)
        return self._laid_out(x.where(real, x.new_zeros(())), layout).contiguous()

    def attend(self, index: int, layouts: Sequence[Layout], **call: Any) -> tuple[Tensor]:
        """An attention on packed q, k and v. `layouts` are theirs and the output's."""
        if not self.are_plain[index]:
            for name, layout in zip("qkv", layouts, strict=False):
                call[name] = self.unpack(call[name], layout)
            return (self.pack(ATTENTION(**call)[0], layouts[3]),)
        order = [call.get("layout", "bhsd").index(axis) for axis in "bshd"]
        call |= {name: call[name].permute(order)[0] for name in "qkv"}
        call |= dict.fromkeys(("mask", "reset_after", "out_order", "gradient_order"))
        call |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), self.offsets)
        call |= dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), self.longest)
        out = ATTENTION(**call | {"biases": [], "layout": "thd"})[0]
        return (out[None].movedim((0, 1, 2, 3), order),)

    def _sight(self, terms: Terms) -> tuple[Tensor, Tensor]:
        """For each query, whether it sees a padded key, and whether it may see no key at all."""
        hidden = dim = self.real.new_zeros(1, 1, 1, 1)
        if terms.mask is not None and terms.reset_after is None:
            hidden = dim = hidden | ~terms.mask
        for index, bias in enumerate(terms.biases):
            if bias.min() <= BLIND:
                dim = dim | (bias <= BLIND)
                if index >= (terms.reset_after or 0):  # A reset undoes the earlier ones.
                    hidden = hidden | (bias <= HIDDEN)
        if terms.is_banded:  # Of all keys, only a query's own is sure to be in its band.
            length = self._sizes[TOKENS]
            is_blind = dim.expand(-1, -1, length, length).diagonal(dim1=2, dim2=3).any(1)
        else:
            is_blind = dim.all(-1).any(1)
        return _any_of(~hidden, ~self.real), is_blind

    def _is_plain(self, terms: Terms) -> bool:
        """Whether each kept token sees all the kept tokens of its row, with no bias."""
        if terms.is_banded or any(x.requires_grad for x in terms.biases):
            return False
        effects = [x != 0 for x in terms.biases] + ([] if terms.mask is None else [~terms.mask])
        return not any((_any_of(x, self.kept) & self.kept).any() for x in effects)

    def _padded_shape(self, layout: Layout) -> list[int]:
        return [math.prod(self._shape(factors)) for factors in layout.padded]

    def _shape(self, sizes: Sequence[int | str]) -> list[int]:
        return [x if isinstance(x, int) else self._sizes[x] for x in sizes]

    def _by_token(self, x: Tensor, layout: Layout) -> Tensor:
        """As [rows or 1, tokens, *features]."""
        x = x.reshape(self._shape(layout.split))
        if BATCH in layout.split:
            return x.movedim(layout.axes, (0, 1))
        return x.movedim(layout.axes[0], 0)[None]

    def _laid_out(self, x: Tensor, layout: Layout) -> Tensor:
        """Undoes `_by_token`."""
        if BATCH in layout.split:
            return x.movedim((0, 1), layout.axes).reshape(self._padded_shape(layout))
        return x[0].movedim(0, layout.axes[0]).reshape(self._padded_shape(layout))


def _any_of(pairs: Tensor, keys: Tensor) -> Tensor:
    """For each query, whether `pairs` holds for it and one of these keys, in any head."""
    pairs = pairs[(None,) * (4 - pairs.dim())]
    return (pairs.any(1) & keys[:, None]).any(-1)
