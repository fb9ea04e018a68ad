"""`SparseMask`, and the ops that build one."""

from attnfuse_ops.masks.sparse.mask import SparseMask

__all__ = ["SparseMask"]
