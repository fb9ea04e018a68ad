"""A group of ranks, and torch's functional collectives on it."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from attnfuse_distributed.torch_private import collectives


class Group(NamedTuple):
    """Plain data, which an op can take. A collective only starts: `wait` for its result."""

    name: str
    rank: int
    size: int

    @classmethod
    def of(cls, group: Any) -> "Group":
        """From a process group, a mesh of one dimension, or None for every rank."""
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("context parallelism needs torch.distributed.init_process_group()")
        if group is None:
            group = dist.group.WORLD
        elif isinstance(group, dist.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group must be a mesh of one dimension, got {group.ndim}")
            group = group.get_group()
        elif not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a ProcessGroup that has this rank in it, a DeviceMesh or None, "
                f"got {type(group).__name__}"
            )
        return cls(group.group_name, group.rank(), group.size())

    def shift(self, x: Tensor, hops: int) -> Tensor:
        """Sends x to the rank `hops` further on, and receives from the one as far back."""
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.rank + hops) % self.size] = received[(self.rank - hops) % self.size] = len(x)
        return collectives.all_to_all_single(x.contiguous(), received, sent, self.name)

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Sends `parts[r]` to rank r. The result holds a part from each rank."""
        each = [1] * self.size
        return collectives.all_to_all_single(parts.contiguous(), each, each, self.name)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""
        return collectives.all_gather_into_tensor(x[None].contiguous(), self.size, self.name)

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """The sum of every rank's `parts[rank]`, with a first dimension of 1."""
        return collectives.reduce_scatter_tensor(parts.contiguous(), "sum", self.size, self.name)


def wait(x: Tensor) -> Tensor:
    return collectives.wait_tensor(x)
