"""Finds hand-written attention in a graph and replaces it with attnfuse's op, or with a cache."""

from attnfuse_inductor.compiler import backend, fuse_attention, incremental, report
from attnfuse_inductor.sites import Report, Site

__all__ = ["Report", "Site", "backend", "fuse_attention", "incremental", "report"]
