"""Ulysses-style all-to-all: each rank attends over the whole sequence with some of the heads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnfuse_core import Options, Tensors
from attnfuse_core.contents import is_traced
from attnfuse_core.layout import token_axis
from attnfuse_distributed.checks import unsharded
from attnfuse_distributed.group import Group, wait
from attnfuse_distributed.shards import join, split
from attnfuse_ops.library import route
from attnfuse_ops.library.autograd import training_settings
from attnfuse_ops.runtime.plans import prepare


def attend(
    tensors: Tensors,
    settings: dict[str, Any],
    group: Group,
    order: str,
    inner: Callable[[Tensors, Options], tuple[Tensor, Tensor]] = route.attend,
) -> tuple[Tensor, Tensor]:
    """Returns out, and lse if the settings ask for it. `inner` attends between the trades."""
    layout = settings.get("layout", "bhsd")
    heads, tokens = layout.index("h"), token_axis(layout)
    q_heads, kv_heads = tensors.q.shape[heads], tensors.k.shape[heads]
    if q_heads % group.size != 0:
        raise ValueError(
            f"strategy 'all_to_all' needs a number of query heads that its {group.size} ranks "
            f"divide, got {q_heads}"
        )
    # Each KV head goes to every rank that has a query head which reads it.
    copies = next(n for n in range(1, group.size + 1) if n * kv_heads % group.size == 0)
    parts = [
        split(x if n == 1 else x.repeat_interleave(n, heads), group.size, "contiguous", heads)
        for x, n in ((tensors.q, 1), (tensors.k, copies), (tensors.v, copies))
    ]
    local = _own_heads(tensors, group)
    if not is_traced():
        shaped = local._replace(q=parts[0][0], k=parts[1][0], v=parts[2][0])
        options = Options(**settings | training_settings(shaped))
        # A backend's refusal comes before any communication.
        _ = prepare(unsharded(shaped, layout, group.size), options).choice

    q, k, v = (join(wait(x), order, tokens) for x in [group.all_to_all(x) for x in parts])
    out, lse = inner(local._replace(q=q, k=k, v=v), Options(**settings))
    if settings.get("return_lse"):
        lse = _trade_back(lse, group, order, lse.dim() - 2, lse.dim() - 1)
    return _trade_back(out, group, order, heads, tokens), lse


def _trade_back(x: Tensor, group: Group, order: str, heads: int, tokens: int) -> Tensor:
    parts = wait(group.all_to_all(split(x, group.size, order, tokens)))
    return join(parts, "contiguous", heads).contiguous()


def _own_heads(tensors: Tensors, group: Group) -> Tensors:
    """Narrows the arguments that were passed whole to this rank's heads."""

    def own(x: Any, dim: int) -> Any:
        if x is None or x.dim() < -dim or x.shape[dim] == 1:
            return x
        count = x.shape[dim] // group.size
        return x.narrow(dim, group.rank * count, count)

    return tensors._replace(
        biases=[own(bias, -3) for bias in tensors.biases],
        mask=own(tensors.mask, -3),
        alibi=own(tensors.alibi, -1),
        sinks=own(tensors.sinks, -1),
    )
