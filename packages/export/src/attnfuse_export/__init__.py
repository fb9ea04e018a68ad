"""Takes attnfuse out of an exported program. Importing this lets `torch.onnx.export` do so too."""

from attnfuse_export.decomposition import decompose

__all__ = ["decompose"]
