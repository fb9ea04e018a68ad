"""For each op, which dims of its inputs pass through it untouched.

A link `(x, dims)` says that index i along dim d of the input x reaches only index i along dim
`dims[d]` of the result, and that the op does the same for every i. None marks a dim that is mixed.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnfuse_inductor import torch_private
from attnfuse_inductor.calls import same, shape_of, value_of
from attnfuse_inductor.torch_private import OpOverload, arguments_of

Links = list[tuple[Node, list[int | None]]]
Rule = Callable[[Node, dict[str, Any]], Links]

ATTENTION = torch.ops.attnfuse.attention_forward.default


def ops(names: str) -> frozenset[OpOverload]:
    """ATen's overloads by name, as in "mm sum.dim_IntList"."""
    paths = (name if "." in name else f"{name}.default" for name in names.split())
    return frozenset(operator.attrgetter(path)(torch.ops.aten) for path in paths)


# These need no links: the shapes before and after say all.
RESHAPES = ops(f"view unsqueeze squeeze squeeze.dim squeeze.dims reshape {torch_private.VIEW}")
PERMUTES = ops("permute transpose.int t")
COPIES = ops("clone alias detach lift_fresh_copy")
# Their `size` may add an axis, along which all values are the same.
BROADCASTS = ops("expand full zeros ones")
ARANGES = ops("arange arange.start arange.start_step")
TRIANGLES = ops("tril triu")


def first_tensor(node: Node) -> Any:
    """The node's traced value. Of several results, the first stands for all."""
    value = value_of(node)
    return value[0] if isinstance(value, list | tuple) and value else value


def tensor_inputs(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if isinstance(first_tensor(x), Tensor)]


def is_random(node: Node) -> bool:
    if node.target == torch.ops.aten.scaled_dot_product_attention.default:
        return bool(arguments_of(node)["dropout_p"])
    return (
        isinstance(node.target, OpOverload)
        and torch.Tag.nondeterministic_seeded in node.target.tags
    )


def has_rule(target: Any) -> bool:
    return target in RESHAPES or _rule_for(target) is not None


def links_of(node: Node) -> Links:
    """Of a node that has a rule and is no reshape. An input with no link is mixed in every dim."""
    rule = _rule_for(node.target)
    assert rule is not None
    return rule(node, arguments_of(node))


def permutation(node: Node) -> list[int]:
    """For each dim of a permute's result, the input's dim that it was."""
    order, a = [*range(_rank(node))], arguments_of(node)
    if "dims" in a:
        return [order[dim] for dim in a["dims"]]
    if order:
        first, second = a.get("dim0", 0), a.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def _rule_for(target: Any) -> Rule | None:
    is_pointwise = isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags
    return _RULES.get(target, _pointwise if is_pointwise else None)


def _rank(node: Node) -> int:
    return int(first_tensor(node).dim())


def _named_dims(dims: int | Iterable[int] | None, rank: int) -> set[int]:
    """As torch reads them: naming none means all."""
    named = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % max(rank, 1) for dim in named}


def _aligned(node: Node, mixed: Iterable[int] = ()) -> Links:
    """All inputs broadcast against the result, and only these of its dims are mixed."""
    rank, mixed = _rank(node), set(mixed)
    dims = [None if dim in mixed else dim for dim in range(rank)]
    return [(x, dims[rank - _rank(x) :]) for x in tensor_inputs(node)]


def _pointwise(node: Node, a: dict[str, Any]) -> Links:
    return _aligned(node)


def _along_dims(node: Node, a: dict[str, Any]) -> Links:
    return _aligned(node, _named_dims(a.get("dim", a.get("dims")), _rank(node)))


def _normalization(node: Node, a: dict[str, Any]) -> Links:
    return _aligned(node, range(_rank(node) - len(a["normalized_shape"]), _rank(node)))


def _padding(node: Node, a: dict[str, Any]) -> Links:
    return _aligned(node, [_rank(node) - 1 - n // 2 for n, x in enumerate(a["pad"]) if x != 0])


def _repeat(node: Node, a: dict[str, Any]) -> Links:
    return _aligned(node, [dim for dim, count in enumerate(a["repeats"]) if count != 1])


def _without(x: Node, dropped: set[int]) -> Links:
    kept = iter(range(_rank(x)))
    return [(x, [None if dim in dropped else next(kept) for dim in range(_rank(x))])]


def _reduction(node: Node, a: dict[str, Any]) -> Links:
    dims = _named_dims(a["dim"], _rank(a["self"]))
    return _aligned(node, dims) if a.get("keepdim") else _without(a["self"], dims)


def _with_new_dim(node: Node, a: dict[str, Any]) -> Links:
    """`stack` and `select_scatter`, whose parts lack one dim of the result."""
    new, dims = a["dim"] % _rank(node), range(_rank(node))
    parts: Links = [(x, [d for d in dims if d != new]) for x in a.get("tensors") or [a["src"]]]
    return parts + [(x, links) for x, links in _aligned(node, [new]) if x is a.get("self")]


def _permute(node: Node, a: dict[str, Any]) -> Links:
    order = permutation(node)
    return [(a["self"], [order.index(dim) for dim in range(len(order))])]


def _leading(node: Node, a: dict[str, Any]) -> Links:
    """The op adds or removes a last dim."""
    x = a["indices"] if "indices" in a else a["self"]
    links: Links = [(x, [dim if dim < _rank(node) else None for dim in range(_rank(x))])]
    return links


def _product(node: Node, a: dict[str, Any]) -> Links:
    *added, left, right = node.args
    assert isinstance(left, Node) and isinstance(right, Node)
    has_rows, has_columns, dims = _rank(left) > 1, _rank(right) > 1, [*range(_rank(node))]
    columns = [dims.pop()] if has_columns else []
    rows = [dims.pop()] if has_rows else []
    return [
        (left, [*dims, *rows, None][-_rank(left) :]),
        (right, [*dims, None, *columns][-_rank(right) :]),
        *(link for link in _aligned(node) if link[0] in added),
    ]


def _linear(node: Node, a: dict[str, Any]) -> Links:
    return [(a["input"], [*range(_rank(a["input"]) - 1), None])]


def _convolution(node: Node, a: dict[str, Any]) -> Links:
    sizes = value_of(a["weight"]).shape[2:]
    is_plain = set(a["stride"]) == {1} and not any([*a["padding"], *a["output_padding"]])
    spatial = [dim if is_plain and size == 1 else None for dim, size in enumerate(sizes, 2)]
    return [(a["input"], [0, None, *spatial])]


def _by_sample(node: Node, a: dict[str, Any]) -> Links:
    return [(a["input"], [0, *[None] * (_rank(node) - 1)])]


def _by_channel(node: Node, a: dict[str, Any]) -> Links:
    return [(a["input"], [0, None, *range(2, _rank(node))])]


def _gather(node: Node, a: dict[str, Any]) -> Links:
    table = [link for link in _along_dims(node, a) if link[0] is a["self"]]
    return [*table, (a["index"], [*range(_rank(node))])]


def _scatter(node: Node, a: dict[str, Any]) -> Links:
    """An index that is shorter than the result is not broadcast: it reaches the first elements."""
    sizes = enumerate(zip(shape_of(a["index"]), shape_of(node), strict=False))
    return _aligned(node, {a["dim"] % _rank(node), *(dim for dim, x in sizes if not same(*x))})


def _index_select(node: Node, a: dict[str, Any]) -> Links:
    table = [link for link in _along_dims(node, a) if link[0] is a["self"]]
    return [*table, (a["index"], [a["dim"] % _rank(node)] * _rank(a["index"]))]


def _index(node: Node, a: dict[str, Any]) -> Links:
    """The indices' dims replace the ones that they index, or go first if those lie apart."""
    indices = {dim: x for dim, x in enumerate(a["indices"]) if x is not None}
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    end = start + max(map(_rank, indices.values()))
    others = iter([*range(start), *range(end, _rank(node))])
    table = [None if dim in indices else next(others) for dim in range(_rank(a["self"]))]
    links: Links = [(x, [*range(end - _rank(x), end)]) for x in indices.values()]
    return [(a["self"], table), *links]


def _attention(node: Node, a: dict[str, Any]) -> Links:
    """Keys are mixed. So are queries if their positions matter, as they do to a window."""
    if (layout := a["layout"]) == "thd" or uses_more_than_terms(node):
        return []
    has_diagonal = a["causal"] or any(a[x] is not None for x in _NEED_A_DIAGONAL)
    b, h, s = map(layout.index, "bhs")
    terms = [*a["biases"], *filter(None, [a["mask"]])]
    return [
        (a["q"], [None if dim == 3 or (dim == s and has_diagonal) else dim for dim in range(4)]),
        *((a[x], [dim if dim in (b, h) else None for dim in range(4)]) for x in "kv"),
        *((x, [b, h, s, None][4 - _rank(x) :]) for x in terms),
    ]


def uses_more_than_terms(attention: Node) -> bool:
    """Whether the call has lengths, pages, a score program or the like."""
    plain = {"q", "k", "v", "biases", "mask", "reset_after", "sinks", "scale", "softcap"}
    plain |= {"dropout", "seed"}
    plain |= {"layout", "causal", "align", *_NEED_A_DIAGONAL, *_CHANGE_NO_VALUE}
    return not arguments_of(attention, with_defaults=False).keys() <= plain


_NEED_A_DIAGONAL = ("window_left", "window_right", "alibi")
_CHANGE_NO_VALUE = ("backend", "backward", "deterministic", "out_order", "gradient_order")

_RULES: dict[Any, Rule] = {
    target: rule
    for rule, targets in {
        _pointwise: {*COPIES, *BROADCASTS, *ARANGES, *TRIANGLES, operator.getitem}
        | ops("native_dropout copy polar complex masked_fill.Tensor floor_divide")
        | {torch_private.to_copy},
        _along_dims: ops(
            """softmax.int log_softmax.int cumsum cumprod flip roll sort topk glu cat slice.Tensor
            slice_scatter split.Tensor split_with_sizes"""
        ),
        _reduction: ops(
            """select.int unbind.int sum.dim_IntList mean.dim prod.dim_int var.correction amax amin
            var_mean.correction max.dim min.dim argmax argmin any.dim any.dims all.dim logsumexp
            linalg_vector_norm"""
        ),
        _normalization: ops("layer_norm native_layer_norm rms_norm"),
        _by_sample: ops("group_norm"),
        _by_channel: ops(torch_private.BATCH_NORM_IN_EVAL),
        _padding: ops("constant_pad_nd"),
        _repeat: ops("repeat"),
        _with_new_dim: ops("stack select_scatter"),
        _permute: PERMUTES,
        _leading: ops("embedding view_as_real view_as_complex"),
        _product: ops("matmul mm bmm addmm baddbmm"),
        _linear: ops("linear"),
        _convolution: ops("convolution"),
        _scatter: ops("scatter.src scatter.value scatter_add"),
        _gather: ops("gather"),
        _index_select: ops("index_select"),
        _index: ops("index.Tensor"),
        _attention: {ATTENTION},
    }.items()
    for target in targets
}
