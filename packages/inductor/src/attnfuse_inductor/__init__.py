"""Finds hand-written attention in a graph and replaces it with attnfuse's op."""

from attnfuse_inductor.compiler import backend, report
from attnfuse_inductor.fuse import fuse_attention
from attnfuse_inductor.sites import Report, Site

__all__ = ["Report", "Site", "backend", "fuse_attention", "report"]
