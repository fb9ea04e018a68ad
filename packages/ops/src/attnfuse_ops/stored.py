"""What stored files need, and nothing else.

A pickle names each class or function by the module that it was in at the time. Each such module
that is gone has a stub here, which holds only the names that a pickle can contain. When you move a
public name, or a class whose instances a public object keeps, add a row. Never remove one.
"""

import importlib
import sys
from types import ModuleType

# The old module: the module that has its names now, and those names.
_MOVED = {
    "attnfuse.distributed.context": ("attnfuse_distributed", "context_parallel_attention"),
    "attnfuse.distributed.shards": ("attnfuse_distributed", "shard_sequence", "unshard_sequence"),
    "attnfuse.drop_in": ("attnfuse_ops", "scaled_dot_product_attention"),
    "attnfuse.functional": ("attnfuse_ops", "attention", "explain"),
    "attnfuse.hf.cache": ("attnfuse_hf.cache", "TransformersCache", "_Layer"),
    "attnfuse.te.dropout": ("attnfuse_te.dropout", "Tracker"),
    "attnfuse.te.inference": ("attnfuse_te", "InferenceParams"),
    "attnfuse.te.module": ("attnfuse_te", "DotProductAttention"),
    "attnfuse_ops.activation.switch": ("attnfuse_ops", "activate", "deactivate"),
    "attnfuse_ops.drop_in": ("attnfuse_ops", "scaled_dot_product_attention"),
    "attnfuse_ops.flex_drop_in": ("attnfuse_ops", "flex_attention"),
    "attnfuse_ops.functional": ("attnfuse_ops", "attention", "explain"),
    "attnfuse_ops.selection": ("attnfuse_ops", "Explanation"),
    "attnfuse_ops.sparse.mask": ("attnfuse_ops", "SparseMask"),
    "attnfuse_ops.weights": ("attnfuse_ops", "attention_weights"),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        home, *names = _MOVED.get(self.__name__, ("",))
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(home), name)


for _old in _MOVED:
    sys.modules[_old] = _MovedModule(_old)
    if (_parent := _old.rpartition(".")[0]) not in ("attnfuse", "attnfuse.hf", "attnfuse_ops"):
        sys.modules[_parent] = _MovedModule(_parent)  # Python imports a module's package first.
