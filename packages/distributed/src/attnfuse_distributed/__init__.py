"""Context parallelism: attention over a sequence that is split between the ranks of a group."""

from attnfuse_distributed.context import context_parallel_attention
from attnfuse_distributed.shards import shard_sequence, unshard_sequence
from attnfuse_ops.library.after_import import import_after

import_after("torch.utils.flop_counter", "attnfuse_distributed.flops")

__all__ = ["context_parallel_attention", "shard_sequence", "unshard_sequence"]
