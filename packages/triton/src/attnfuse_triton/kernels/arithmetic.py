"""Casts, products and tanh: everything that differs between a GPU and Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def _dot16(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter would multiply the raw bits of bfloat16. And unlike a tensor core's, its
        # float32 sums round differently in different places of a tile.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total = (total + tl.dot(a, b, out_dtype=tl.float64)).to(tl.float32)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 that hold all 24 bits of a float32."""
    high = narrow(x, tl.bfloat16)
    x -= high.to(tl.float32)
    middle = narrow(x, tl.bfloat16)
    return high, middle, narrow(x - middle.to(tl.float32), tl.bfloat16)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32, on tensor cores.

    float32 takes six products of bfloat16, smallest first; TF32 would keep 11 bits. With `SWAPPED`
    they are summed in the order of `b.T @ a.T`, and match it bit for bit. Backward needs that: one
    ulp of a large score visibly changes its probability.
    """
    if a.dtype == tl.float32:
        x, y = _thirds(a), _thirds(b)
        product = _dot16(x[1], y[1], tl.full(total.shape, 0, tl.float32))
        for n in tl.static_range(2, 0, -1):
            product = _dot16(x[0 if SWAPPED else n], y[n if SWAPPED else 0], product)
            product = _dot16(x[n if SWAPPED else 0], y[0 if SWAPPED else n], product)
        # Tensor cores truncate as they add, so a long sum is kept out of them.
        total += _dot16(x[0], y[0], product)
    else:
        total = _dot16(a, b, total)
    return total


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As accurate as inputs of `dtype` need."""
    if INTERPRETED or dtype == tl.float32:
        # Near zero the exponential form cancels, so Padé's [5/4] approximant takes over.
        size = tl.abs(x)
        square = x * x
        near = size < 0.625
        above = tl.where(near, size * square * (315 + 14 * square), 2.0)
        below = tl.where(near, 945 + square * (420 + 15 * square), exp(2 * size) + 1)
        size = tl.where(near, size, 1.0) - above / below
        y = tl.where(x < 0, -size, size)
    else:  # One instruction, good to 11 bits.
        y = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return y
