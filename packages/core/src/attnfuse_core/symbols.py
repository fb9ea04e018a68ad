"""Comparisons of sizes that may depend on data, such as the length of `x[keep]` while it is traced.

A tracer can't decide those. A check lets them pass, since the op checks real sizes as it runs.
"""

from typing import Any

from torch import Tensor


def certainly(condition: Any) -> bool:
    """The condition, or False if only the data can tell."""
    if condition is True or condition is False:
        return condition
    if isinstance(condition, Tensor):  # Under `jit.trace`, sizes are tensors.
        return bool(condition)
    # This takes half a second to import, which whoever made a symbol has already paid.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def can_broadcast(size: Any, full: Any) -> bool:
    return not (certainly(size != 1) and certainly(size != full))
