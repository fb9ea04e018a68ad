"""Every private name of torch's that this package uses, and why no public one will do."""

import torch
from torch._library.fake_impl import allocate_size


def new_dynamic_size(at_least: int) -> torch.SymInt:
    """In an op's fake: a size that depends on data.

    The public `get_ctx().new_dynamic_size` breaks the graph, unless the user compiles with
    `fullgraph=True`.
    """
    return allocate_size(torch.library.get_ctx()._shape_env, min_val=at_least)
