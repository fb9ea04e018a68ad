"""What stored files need: a pickle names each class or function by its module at the time."""

import sys

from attnfuse_ops.calls import drop_in, flex_drop_in, functional, weights
from attnfuse_ops.masks import sparse
from attnfuse_ops.runtime import selection

_MOVED = {
    "drop_in": drop_in,
    "flex_drop_in": flex_drop_in,
    "functional": functional,
    "selection": selection,
    "sparse": sparse,
    "sparse.mask": sparse.mask,
    "weights": weights,
}
sys.modules.update({f"attnfuse_ops.{name}": module for name, module in _MOVED.items()})
