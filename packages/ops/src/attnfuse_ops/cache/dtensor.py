"""A cache's step on DTensors: each rank's cache holds its own sequences and heads alone."""

from attnfuse_ops.cache.op import STORE_FIELDS
from attnfuse_ops.library.dtensor import run_on_each_rank

for _op in STORE_FIELDS:
    run_on_each_rank(_op)
