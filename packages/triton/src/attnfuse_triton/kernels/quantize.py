"""Rounds tokens to 8 bits, just as attnfuse_ops/cache/storage.py does, and reads them back.

E4M3 values are handled by hand, as uint8: Triton knows that type only on some chips.
"""

import torch
import triton
import triton.language as tl

from attnfuse_core.bookkeeping import CENTER_GAIN, LARGEST_STORED

_INT8_STEP = tl.constexpr(1 / LARGEST_STORED[torch.int8])
_E4M3_STEP = tl.constexpr(1 / LARGEST_STORED[torch.float8_e4m3fn])
_CENTER_GAIN = tl.constexpr(CENTER_GAIN)
_LEAST_NORMAL_BITS = tl.constexpr(0x00800000)
_INFINITY_BITS = tl.constexpr(0x7F800000)
# Adding this leaves the nearest integer in a float32's lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def magnitudes(x: tl.tensor) -> tl.tensor:
    """As the bits of a float32, which keep their order, and make NaN the largest."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    """The quantization scale of rows whose largest `magnitudes` are these."""
    step = _INT8_STEP if STORAGE == tl.int8 else _E4M3_STEP  # noqa: SIM300
    scale = largest.to(tl.float32, bitcast=True) * step
    return tl.maximum(magnitudes(scale), _LEAST_NORMAL_BITS).to(tl.float32, bitcast=True)


@triton.jit
def better_scale(whole: tl.tensor, relative: tl.tensor) -> tl.tensor:
    """Picks a key's own scale, or that of its difference from the center, marked by a minus."""
    return tl.where(relative * _CENTER_GAIN < whole, -relative, whole)


@triton.jit
def zero_unless_finite(x: tl.tensor) -> tl.tensor:
    return tl.where(magnitudes(x) < _INFINITY_BITS, x.to(tl.float32), 0.0)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Its lowest byte is the nearest integer, with ties going to the even one."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    bits = magnitudes(x)
    # Rounds off 20 bits of the mantissa, and moves the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    code = tl.where(tl.abs(x) < 2.0**-6, _nearest(tl.abs(x) * 2.0**9), normal)
    return code & 0x7F | (x.to(tl.int32, bitcast=True) >> 24) & 0x80


@triton.jit
def quantized(x: tl.tensor, scale: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    x = tl.div_rn(x.to(tl.float32), tl.broadcast_to(scale, x.shape))
    x = tl.where(x == x, x, 0)  # The scale is not finite then, so this reads back as NaN.
    return (_nearest(x) if STORAGE == tl.int8 else _e4m3(x)).to(STORAGE)  # noqa: SIM300


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """8-bit values as float32, exactly."""
    if x.dtype == tl.int8:
        wide = x.to(tl.float32)
    else:
        # With its bits in the places of a float16's, a value is 2**8 times too small.
        code = x.to(tl.uint16)
        bits = tl.where(code & 0x7F == 0x7F, 0x7E00, (code & 0x7F) << 7 | (code & 0x80) << 8)
        wide = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
    return wide
