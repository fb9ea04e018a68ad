"""Every private name of torch's and transformers' used here, and why no public one will do."""

from typing import Any

import torch
from torch._library.fake_impl import allocate_size


def new_dynamic_size(at_least: int) -> torch.SymInt:
    """In an op's fake: a size that depends on data.

    The public `get_ctx().new_dynamic_size` breaks the graph, unless the user compiles with
    `fullgraph=True`.
    """
    return allocate_size(torch.library.get_ctx()._shape_env, min_val=at_least)


def implementation_of(config: Any) -> str | None:
    """The attention that a transformers configuration asks for. It has a public setter only."""
    return config._attn_implementation
