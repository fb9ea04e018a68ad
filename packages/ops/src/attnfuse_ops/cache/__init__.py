"""`KVCache`, and the op that appends to one and attends over it."""

from attnfuse_ops.cache.kv_cache import KVCache
from attnfuse_ops.cache.op import attend_cached, attention_cached, bind_cached, explain_cached

__all__ = ["KVCache", "attend_cached", "attention_cached", "bind_cached", "explain_cached"]
