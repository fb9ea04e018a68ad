"""`context_parallel_attention`: checks a call, and hands it to its strategy."""

import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor

from attnfuse_core import Options, Tensors, UnsupportedError, check_call
from attnfuse_core.layout import token_axis
from attnfuse_distributed import all_to_all
from attnfuse_distributed.checks import refuse_forward_mode, unsharded
from attnfuse_distributed.group import Group
from attnfuse_distributed.library import context_parallel_forward
from attnfuse_distributed.shards import check_shard, order_for
from attnfuse_ops import attention, draw_seed
from attnfuse_ops.calls.functional import check_keywords
from attnfuse_ops.library.autograd import training_settings
from attnfuse_ops.library.ranks import seed_of_rank
from attnfuse_ops.runtime.arguments import op_settings, pack

# Any other argument of `attention`, a new one too, is refused.
_EVERY_STRATEGY_TAKES = (
    *("layout", "scale", "causal", "window", "align", "softcap", "alibi", "sinks", "dropout"),
    *("return_lse", "backend", "backward"),
)
_ALL_TO_ALL_TAKES = (
    *("bias", "mask", "q_lens", "kv_lens"),
    *("cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"),
)
_DEFAULTS = {name: x.default for name, x in inspect.signature(attention).parameters.items()}


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any,
    strategy: str,
    order: str | None = None,
    **features: Any,
) -> Any:
    """`attention` over a sequence that is split between ranks, each of which must make this call.

    Args:
        q, k, v: This rank's shards, as `shard_sequence` cuts them: one shape on every rank.
        group: A process group, a `DeviceMesh` of one dimension, or None for every rank.
        strategy: "ring" passes keys and values from rank to rank, "all_gather" gathers them, and
            "all_to_all" trades sequence for heads.
        order: How the sequence was split, "zigzag" or "contiguous". By default "all_to_all" takes
            it contiguous and the others zigzag. Packed tokens are split as one long sequence.
        **features: `attention`'s arguments, whole and the same on every rank. Only "all_to_all"
            takes a bias, a mask, lengths or packed sequences. The gradients of sinks, slopes and
            a bias are each rank's share, to be summed over the group like those of any weight.

    Returns:
        This rank's shard of the output, or of `(out, lse)`.
    """
    ranks, order = Group.of(group), order_for(strategy, order)
    tensors, options = pack({"q": q, "k": k, "v": v, **_taken(features, strategy)})
    settings = op_settings(tensors, options)
    if settings.get("dropout"):
        tensors = tensors._replace(seed=seed_of_rank(draw_seed(q.device), dist.get_rank()))
    _check(tensors, Options(**settings), ranks, order)

    if strategy == "all_to_all":
        out, lse = all_to_all.attend(tensors, settings, ranks, order)
    else:
        out, lse = context_parallel_forward(
            *(tensors.q, tensors.k, tensors.v, tensors.alibi, tensors.sinks, tensors.seed),
            group=ranks.name,
            rank=ranks.rank,
            size=ranks.size,
            strategy=strategy,
            order=order,
            **settings,
            **training_settings(tensors),
        )
    return (out, lse) if settings.get("return_lse") else out


def _taken(features: dict[str, Any], strategy: str) -> dict[str, Any]:
    """The features that the strategy takes. Raises if another is in use."""
    check_keywords("context_parallel_attention", features)
    taken, refused = {}, []
    for name, x in features.items():
        if name in _EVERY_STRATEGY_TAKES or (
            strategy == "all_to_all" and name in _ALL_TO_ALL_TAKES
        ):
            taken[name] = x
        elif x is not _DEFAULTS[name]:
            refused.append(name)
    packed = strategy != "all_to_all" and features.get("layout") == "thd"
    if packed or refused:
        names = ", ".join(["layout 'thd'", *refused] if packed else refused)
        hint = "; 'all_to_all' does" if all(name in _ALL_TO_ALL_TAKES for name in refused) else ""
        raise UnsupportedError(f"strategy {strategy!r} does not support {names}{hint}")
    return taken


def _check(tensors: Tensors, options: Options, group: Group, order: str) -> None:
    refuse_forward_mode(tensors.differentiable().values())  # Collectives would drop the tangents.
    check_call(tensors._replace(biases=[], mask=None), options)
    check_call(unsharded(tensors, options.layout, group.size), options)
    for name, x in (("q", tensors.q), ("k", tensors.k)):
        check_shard(name, x.shape[token_axis(options.layout)], order)
