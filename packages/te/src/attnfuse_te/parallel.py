"""TE's arguments for tensor and context parallelism."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_distributed import all_to_all, context_parallel_attention
from attnfuse_distributed.group import Group, wait
from attnfuse_ops import draw_seed
from attnfuse_ops.library.ranks import seed_of_rank
from attnfuse_ops.runtime.arguments import op_settings, pack
from attnfuse_te.dropout import seeded_attention
from attnfuse_te.inputs import Keywords, one_of
from attnfuse_te.padding import Padding

_STRATEGIES = {"p2p": "ring", "all_gather": "all_gather", "a2a": "all_to_all"}
_NESTED = "a2a+p2p"


def heads_per_rank(heads: int, groups: int, ranks: int) -> tuple[int, int]:
    """A rank's query heads and KV heads. With more ranks than KV heads, each has a copy of one."""
    if heads % groups != 0:
        raise ValueError(f"num_gqa_groups must divide num_attention_heads={heads}, got {groups}")
    if heads % ranks != 0:
        raise ValueError(f"tp_size must divide num_attention_heads={heads}, got {ranks}")
    if groups % ranks != 0 and ranks % groups != 0:
        raise ValueError(
            f"tp_size must divide num_gqa_groups={groups}, or be a multiple of it, got {ranks}"
        )
    return heads // ranks, max(groups // ranks, 1)


def checked_group(name: str, group: Any) -> Any:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a ProcessGroup of this rank, got {type(group).__name__}")
    return group


def check_balancing(strategy: Any) -> None:
    """Takes a member of TE's `CPLoadBalancingStrategy`, or its value."""
    value = getattr(strategy, "value", strategy)
    one_of("load_balancing_strategy", value, ("dual_chunk_swap", "no_load_balance"))
    if value == "no_load_balance":
        raise UnsupportedError(
            "load_balancing_strategy NO_LOAD_BALANCE is not supported: it is for qkv_format 'thd' "
            "with cp_comm_type='all_gather', and here 'thd' needs 'a2a'"
        )


class Context(NamedTuple):
    """The ranks that share a sequence."""

    comm_type: str
    groups: tuple[Any, ...]  # Two for "a2a+p2p", in that order.

    @classmethod
    def of(cls, cp_group: Any, comm_type: str) -> "Context":
        one_of("cp_comm_type", comm_type, (*_STRATEGIES, _NESTED))
        if cp_group is None:
            return cls(comm_type, ())
        if comm_type != _NESTED:
            return cls(comm_type, (checked_group("cp_group", cp_group),))
        if not isinstance(cp_group, (list, tuple)) or len(cp_group) != 2:
            raise TypeError(f"cp_group must be two groups for {_NESTED!r}, got {cp_group!r}")
        return cls(comm_type, tuple(checked_group("cp_group", group) for group in cp_group))

    @property
    def size(self) -> int:
        return math.prod([group.size() for group in self.groups])

    def check_ranks(self, cp_global_ranks: Any) -> None:
        """Only the groups are used, so `cp_global_ranks` must agree with them."""
        for group in () if cp_global_ranks is None else self.groups:
            ranks, stated = dist.get_process_group_ranks(group), list(cp_global_ranks)
            if len(stated) != self.size or [rank for rank in stated if rank in ranks] != ranks:
                raise ValueError(f"cp_global_ranks must list cp_group's {ranks}, got {stated}")

    def refuse(self, mask_type: str, **others: Any) -> None:
        """Refuses early, so that errors name TE's arguments. `others` must all be None."""
        if refused := [name for name, x in others.items() if x is not None]:
            raise UnsupportedError(f"cp_group can't be used with {', '.join(refused)}")
        if "padding" in mask_type and self.comm_type != "a2a":
            raise UnsupportedError(
                f"cp_group takes attn_mask_type {mask_type!r}, and so qkv_format 'thd', only with "
                f"cp_comm_type='a2a', got {self.comm_type!r}"
            )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **features: Any) -> Any:
        if self.comm_type != _NESTED:
            how: Keywords = {"strategy": _STRATEGIES[self.comm_type], "order": "zigzag"}
            return context_parallel_attention(q, k, v, group=self.groups[0], **how, **features)
        # After the all-to-all, a rank holds its whole group's tokens. They form the two zigzag
        # chunks that the ring between the groups expects of it.
        return self._trade(Context("p2p", self.groups[1:]).attend, "zigzag", q, k, v, **features)

    def attend_packed(self, pads: Padding, q: Tensor, k: Tensor, v: Tensor, **features: Any) -> Any:
        """Attends to packed sequences. `pads` sorts the tokens of all ranks, padding last.

        A call for `lse` comes from `max_logit`, which needs no order, so it is not sorted back.
        """

        def attend(q: Tensor, k: Tensor, v: Tensor, **call: Any) -> Any:
            q, k, v, call = pads.sort(q, k, v, call)
            seed = seed_of_rank(draw_seed(q.device), dist.get_rank()) if "dropout" in call else None
            result = seeded_attention(q, k, v, seed=seed, **call)
            return result if "return_lse" in call else pads.restore(result)

        return self._trade(attend, "contiguous", q, k, v, **features)

    def largest(self, x: Tensor) -> Tensor:
        for group in self.groups:
            x = wait(Group.of(group).all_gather(x)).amax(dim=0)
        return x

    def _trade(
        self, attend: Callable[..., Any], order: str, q: Tensor, k: Tensor, v: Tensor, **call: Any
    ) -> Any:
        """Trades tokens for heads within the first group, attends, and trades back."""

        def inner(own: Tensors, _: Options) -> tuple[Tensor, Tensor]:
            result = attend(own.q, own.k, own.v, **call | {"alibi": own.alibi, "sinks": own.sinks})
            return result if "return_lse" in call else (result, result)

        tensors, options = pack({"q": q, "k": k, "v": v, **call, "dropout": 0.0})
        settings = op_settings(tensors, options)
        out, lse = all_to_all.attend(tensors, settings, Group.of(self.groups[0]), order, inner)
        return (out, lse) if "return_lse" in call else out
