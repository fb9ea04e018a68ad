"""What attnfuse has of `flash_attn.ops.triton`. Here these are torch operators, for any device."""

from attnfuse_flash.ops.triton import rotary  # noqa: F401
