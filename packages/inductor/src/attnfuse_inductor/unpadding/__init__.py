"""Runs an encoder on its real tokens only.

The model is traced. Steps that treat each token alone then run on one row that holds the tokens of
the whole batch, and all other steps run as they did.
"""

from attnfuse_inductor.unpadding.cache import Programs

__all__ = ["Programs"]
