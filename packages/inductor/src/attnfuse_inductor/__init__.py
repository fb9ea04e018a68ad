"""Finds hand-written attention in a graph and replaces it with attnfuse's op."""

from attnfuse_inductor.compiler import backend, fuse_attention, report
from attnfuse_inductor.sites import Report, Site

__all__ = ["Report", "Site", "backend", "fuse_attention", "report"]
