"""Reads a call of torch's `scaled_dot_product_attention` as a matched attention."""

import math

import torch
from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Bias, Factor, Fill, Match, Term
from attnfuse_inductor.axes import Operand
from attnfuse_inductor.calls import TorchCall, is_tensor, same, shape_of, static, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.operands import OperandReader
from attnfuse_inductor.sites import Refusal


def is_sdpa(node: Node) -> bool:
    return TorchCall.of(node).name == "scaled_dot_product_attention" and is_tensor(node)


def _has_own_kernels(device: torch.device) -> bool:
    """Whether attnfuse has kernels for the device, which makes SDPA worth replacing.

    Elsewhere the op would only call torch's, and its dropout could not be captured in a CUDA graph.
    """
    if device.type != "cuda" or torch.version.hip:
        return device.type == "cpu"
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def check_has_own_kernels(node: Node) -> None:
    if not _has_own_kernels(device := value_of(node).device):
        raise Refusal(f"attnfuse has no kernel for {device} that could be faster than torch's")


def match_sdpa(node: Node, effects: Effects) -> Match:
    call, operands, dtype = TorchCall.of(node), OperandReader(effects, node), value_of(node).dtype
    device = value_of(node).device
    q, k, v = call.arg(0, "query"), call.arg(1, "key"), call.arg(2, "value")
    dropout = static(call.arg(4, "dropout_p", default=0.0))
    causal = static(call.arg(5, "is_causal", default=False))
    if dropout is None or causal is None or dropout >= 1:
        raise Refusal("dropout_p or is_causal is only known at run time, or drops everything")

    result = Operand(node, [ax.new_axis(size) for size in shape_of(node)])
    *outer, queries, v_head_dim = result.axes
    keys, head_dim = ax.new_axis(shape_of(k)[-2]), ax.new_axis(shape_of(q)[-1])
    scores = [*outer, queries, keys]

    def of_keys(x: Node, last: ax.Axis) -> Operand:
        axes = [*outer, keys, last]
        if len(shape_of(x)) > 2 and not same(shape_of(x)[-3], shape_of(node)[-3]):  # enable_gqa
            axes[-3] = ax.slowest_part(axes[-3], shape_of(x)[-3])
        return ax.broadcast(x, axes)

    terms: list[Term] = []
    if (mask := call.arg(3, "attn_mask")) is not None:
        if value_of(mask).dtype == torch.bool:
            terms.append(Fill(operands.read(ax.broadcast(mask, scores), node), True, -math.inf))
        elif device.type in effects.mode[node].autocast and value_of(mask).dtype != dtype:
            terms.append(Bias(operands.read(ax.broadcast(mask, scores), node), rounded_to=dtype))
        else:
            terms += operands.read_bias(ax.broadcast(mask, scores), node, 1.0)

    scale, factors = call.arg(6, "scale"), []
    if isinstance(scale, Node):
        factors.append(Factor(Operand(scale, []), divides=False))
        scale = 1.0
    return Match(
        q=operands.read(ax.broadcast(q, [*outer, queries, head_dim]), node),
        k=operands.read(of_keys(k, head_dim), node),
        v=operands.read(of_keys(v, v_head_dim), node),
        result=result,
        dtype=dtype,
        scores=scores,
        query_axis=queries,
        keys=keys,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        scale=scale,
        q_factors=factors,
        terms=terms,
        top_left_causal=causal,
        dropout=float(dropout),
        nodes=[node],
    )
