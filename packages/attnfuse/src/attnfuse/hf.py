"""attnfuse inside transformers. `TransformersCache` imports that, so it loads on first use."""

from typing import TYPE_CHECKING

from attnfuse_hf import __getattr__, register_transformers  # noqa: F401

if TYPE_CHECKING:
    from attnfuse_hf import TransformersCache

__all__ = ["TransformersCache", "register_transformers"]
