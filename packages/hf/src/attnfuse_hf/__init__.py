"""attnfuse inside transformers. That takes seconds to import, so it waits until it is asked for."""

from typing import TYPE_CHECKING

from attnfuse_hf import packing  # noqa: F401  (registers an op that stored programs may name)
from attnfuse_hf.versions import require_transformers

if TYPE_CHECKING:
    from attnfuse_hf.cache import TransformersCache

__all__ = ["TransformersCache", "register_transformers"]


def register_transformers() -> None:
    """Lets transformers' models take `attn_implementation="attnfuse"`.

    transformers has no hooks for refusing a model or for joining continuous batching, so this
    wraps a few of its methods. The wrappers act only on models that ask for "attnfuse".

    Raises:
        ImportError: Unless transformers 5.14 or later is installed.
    """
    require_transformers()
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnfuse_hf.batching import join_continuous_batching
    from attnfuse_hf.forward import attention_forward
    from attnfuse_hf.masks import describe_mask
    from attnfuse_hf.models import NAME, check_models_as_they_load

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)
    check_models_as_they_load()
    join_continuous_batching()


def __getattr__(name: str) -> object:
    if name != "TransformersCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_transformers()
    from attnfuse_hf.cache import TransformersCache

    return TransformersCache
