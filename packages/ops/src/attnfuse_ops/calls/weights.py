"""`attention_weights`: the definition, as far as its probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import (
    Problem,
    Tensors,
    UnsupportedError,
    check_call,
    check_values,
    require,
)
from attnfuse_core.call import INTEGERS, TENSORS, argument_of
from attnfuse_core.contents import is_traced
from attnfuse_core.layout import axes_of
from attnfuse_core.sequences import Indices
from attnfuse_ops.calls.functional import check_keywords
from attnfuse_ops.library import score_mod
from attnfuse_ops.library.autograd import training_settings
from attnfuse_ops.masks.sparse import SparseMask
from attnfuse_ops.runtime.arguments import as_type, draw_seed, pack, typed
from attnfuse_ops.runtime.backends import check_backend_name
from attnfuse_reference.definition import Definition

Rows = int | slice | Sequence[int] | Tensor


def attention_weights(q: Tensor, k: Tensor, *, rows: Rows | None = None, **same: Any) -> Tensor:
    """The probabilities that `attention` multiplies the values by, with all their derivatives.

    This is plain torch code, which holds a few float32 copies of k and of the rows asked for.

    Args:
        q, k: Queries and keys.
        rows: The positions of the queries to give weights for, within each sequence. Memory grows
            with their number. By default, all.
        same: Any of `attention`'s keywords but a cache. `backend`, `backward` and `return_lse`
            make no difference to the weights. After the same seed, `dropout` drops the same
            elements as `attention` does on every backend but cuDNN.

    Returns:
        [B, Hq, rows, Skv] in every layout, packed or not, in the output's dtype. With sinks, a row
        sums to less than 1. A query that sees no key, and padding, give zeros.
    """
    problem, tensors = _checked(q, k, same)
    indices = Indices.of(problem)
    if rows is not None:
        indices = indices._replace(queries=_chosen(indices.queries, rows))
        tensors = _of_queries(problem, tensors, indices.queries)
    with torch.autocast(q.device.type if q.device.type != "meta" else "cpu", enabled=False):
        defined = Definition(problem, tensors, indices)
        return defined.dropped(defined.probabilities()).to(problem.dtype).contiguous()


def _checked(q: Tensor, k: Tensor, same: dict[str, Any]) -> tuple[Problem, Tensors]:
    check_keywords("attention_weights", same)
    if same.pop("cache", None) is not None or same.pop("slots", None) is not None:
        raise UnsupportedError("attention_weights takes no cache or slots: pass all the keys as k")
    if isinstance(same.get("mask"), SparseMask):
        same |= same.pop("mask")._arguments()
    no_values = k[..., :0] if isinstance(k, Tensor) and k.dim() > 0 else k
    tensors, options = pack({"q": q, "k": k, "v": no_values, **same})
    options = typed(tensors, options)
    if options.dropout:
        tensors = tensors._replace(seed=draw_seed(q.device))
    if tensors.descale is not None:  # Refuses its gradients.
        check_call(tensors, options._replace(**training_settings(tensors)))
    if is_traced():
        return score_mod.checked(tensors, options)
    check_call(tensors, options)
    check_backend_name(options.backend)
    check_values(problem := Problem.of(tensors, options), tensors)
    return problem, tensors


def _chosen(positions: Tensor, rows: Rows) -> Tensor:
    """As indexing would choose them, but an int keeps its axis."""
    if isinstance(rows, slice):
        return positions[rows]
    if not isinstance(rows, Tensor):
        each = rows if isinstance(rows, Sequence) else [rows]
        rows = positions.new_tensor([as_type("each of rows", x, int) for x in each])
    if rows.dtype not in INTEGERS or rows.dim() > 1:
        got = f"{rows.dtype} and shape {tuple(rows.shape)}"
        raise TypeError(f"rows must be a vector of int32 or int64, got {got}")
    rows, count = rows.reshape(-1).to(positions), positions.shape[0]
    require((rows >= -count) & (rows < count), "rows must index the queries of a sequence", rows)
    return positions[rows]


def _of_queries(problem: Problem, tensors: Tensors, rows: Tensor) -> Tensors:
    """The definition finds packed queries by itself."""
    chosen = {}
    for name, x in tensors.named().items():
        row = TENSORS[argument_of(name)]
        axes = axes_of(argument_of(name), problem.layout, problem.page_size is not None)
        if "q" in axes and not (row.axes == "Q" and problem.layout == "thd"):
            dim = axes.index("q") - len(axes)
            if x.dim() >= -dim and not (row.broadcasts and x.shape[dim] == 1):
                chosen[name] = x.index_select(dim, rows)
    return tensors.replaced(chosen)
