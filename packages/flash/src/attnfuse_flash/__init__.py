"""flash-attn's functions on attnfuse's kernels. They run on any device, and compile whole.

The names here are flash-attn 2's. Those of FlashAttention 3 are in `flash_attn_3`.
"""

from attnfuse_flash import bert_padding, flash_attn_3, layers, ops  # noqa: F401
from attnfuse_flash.finder import VERSION, stand_in
from attnfuse_flash.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = VERSION

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "stand_in",
]
