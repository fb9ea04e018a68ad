"""What attnfuse has of `flash_attn.layers`."""

from attnfuse_flash.layers import rotary  # noqa: F401
