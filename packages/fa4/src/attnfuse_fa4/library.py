"""The installed FlashAttention 4. It takes seconds to import, so that waits for a call to run."""

import functools
import importlib
from importlib import metadata
from typing import Any


@functools.cache
def is_installed() -> bool:
    return any(metadata.distributions(name="flash-attn-4"))


@functools.cache
def passes() -> tuple[Any, Any]:
    """Forward and backward. They are private: the public functions have autograd around them."""
    interface = importlib.import_module("flash_attn.cute.interface")
    return vars(interface)["_flash_attn_fwd"], vars(interface)["_flash_attn_bwd"]


def __getattr__(name: str) -> str:
    """Verdicts depend on `__version__`. The package's own is always 0.0.0."""
    if name != "__version__":
        raise AttributeError(name)
    return ", ".join(map(metadata.version, ("flash-attn-4", "nvidia-cutlass-dsl")))
