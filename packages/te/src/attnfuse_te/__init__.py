"""TransformerEngine's attention module and its cache, with their arguments and conventions."""

from attnfuse_te.inference import InferenceParams
from attnfuse_te.module import DotProductAttention

__all__ = ["DotProductAttention", "InferenceParams"]
