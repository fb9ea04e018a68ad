"""TransformerEngine's attention module and its cache, with their arguments and conventions."""

from attnfuse.te.inference import InferenceParams
from attnfuse.te.module import DotProductAttention

__all__ = ["DotProductAttention", "InferenceParams"]
