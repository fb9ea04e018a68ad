"""Writes a matched attention into the graph as one call of the op."""

import operator
from typing import Any

import torch
from torch.fx import Node

from attnfuse_core import Options
from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Match
from attnfuse_inductor.axes import Axes, Operand
from attnfuse_inductor.builder import Builder, aten
from attnfuse_inductor.calls import example, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.masks import Masks, find_window
from attnfuse_inductor.sites import Refusal
from attnfuse_ops import attention_forward, draw_seed


def emit(site: Match, build: Builder, effects: Effects) -> tuple[Node, Node, tuple[str, ...]]:
    """Returns the op, a node that equals `site.result`, strides too, and the features in words."""
    batch, kv_heads, group, queries = site.groups()
    heads = kv_heads + group
    scores = [batch, heads, queries, site.keys]
    memory_order = _memory_order(site.result.node)
    in_memory = [site.result.axes[dim] for dim in memory_order]

    def laid_out(layout: str, *bhsd: ax.Axis) -> Axes:
        return [bhsd["bhsd".index(letter)] for letter in layout]

    # Prefer the layout in which the op's output needs no copy to match the old result.
    out_axes = {
        x: laid_out(x, batch, heads, queries, site.v_head_dim) for x in ("bhsd", "bshd", "sbhd")
    }
    layout = next((x for x in out_axes if ax.flat(out_axes[x]) == ax.flat(in_memory)), "bhsd")
    q_axes = laid_out(layout, batch, heads, queries, site.head_dim)

    q = build.times(build.arrange(site.q, q_axes), site.q_factors, q_axes)
    k = build.arrange(site.k, laid_out(layout, batch, kv_heads, site.keys, site.head_dim))
    v = build.arrange(site.v, laid_out(layout, batch, kv_heads, site.keys, site.v_head_dim))
    window = find_window(site, scores, effects)
    masks = Masks(build, window.remaining, scores, site.dtype)
    tensors: dict[str, Any] = {"mask": masks.mask}
    if site.sinks is not None:
        if not set(ax.flat(site.sinks.axes)) <= set(heads):
            raise Refusal("the sinks vary along more than the heads")
        tensors["sinks"] = build.floating(build.arrange(site.sinks, [heads]))
    if site.dropout:
        tensors["seed"] = draw_seed(value_of(q).device, build.fresh)

    options = Options(
        layout=layout,
        scale=site.scale,
        softcap=site.softcap,
        dropout=site.dropout,
        reset_after=masks.reset_after,
        **window.settings,
    )
    settings = {n: x for n, x in options._asdict().items() if x != Options._field_defaults[n]}
    inputs = (*(build.cast(x, site.dtype) for x in (q, k, v)), masks.biases)
    # The op saves its inputs for backward, where the old code may have saved only their products.
    # So one that is written to later needs a copy.
    if value_of(site.anchor).requires_grad:
        arguments: Any = inputs, tensors
        inputs, tensors = torch.fx.map_arg(
            arguments, lambda x: _clone_if(build, x, effects.written(x, site.anchor))
        )
    tensors = {name: x for name, x in tensors.items() if x is not None}
    outputs = build.fresh(attention_forward, *inputs, **tensors, **settings)
    out = build.call(operator.getitem, outputs, 0)

    out = _clone_if(build, out, effects.written(site.result.node, site.result.node))
    if site.result_scale != 1:
        out = build.call(aten.mul.Tensor, out, site.result_scale)
    out = build.times(out, site.result_factors, out_axes[layout])
    out = build.arrange(Operand(out, out_axes[layout]), in_memory)
    out = build.cast(out, value_of(site.result.node).dtype)
    if ax.flat(out_axes[layout]) != ax.flat(in_memory) or site.result_factors:
        out = _clone_if(build, out, True)
    out = build.permute(out, [memory_order.index(dim) for dim in range(len(memory_order))])

    features = {
        "grouped heads": group,
        "causal": options.causal,
        "window": window.left is not None or window.right,
        "softcap": site.softcap,
        "bias": len(masks.biases) == 1,
        f"{len(masks.biases)} biases": len(masks.biases) > 1,
        "mask": masks.mask,
        "sinks": site.sinks,
        "dropout": site.dropout,
    }
    return outputs, out, tuple(name for name, used in features.items() if used)


def _clone_if(build: Builder, node: Node, copy: bool) -> Node:
    if not copy:
        return node
    return build.fresh(aten.clone.default, node, memory_format=torch.contiguous_format)


def _memory_order(node: Node) -> list[int]:
    """A dense tensor's dimensions, slowest first. Later views depend on it."""
    value = value_of(node)
    return sorted(range(value.dim()), key=lambda dim: -example(value.stride(dim)))
