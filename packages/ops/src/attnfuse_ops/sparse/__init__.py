"""`SparseMask`, and the ops that build one."""

from attnfuse_ops.sparse.mask import SparseMask

__all__ = ["SparseMask"]
