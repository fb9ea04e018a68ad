"""What attnfuse has of `flash_attn.ops`."""

from attnfuse_flash.ops import triton  # noqa: F401
