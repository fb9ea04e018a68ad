// Elementwise functions, each within about two units in the last place.
#pragma once

#include "simd.h"

namespace attnfuse {
namespace {

// e^x for x <= 0, and for what rounding leaves just above. -inf gives exactly 0, 0 gives exactly 1,
// and NaN stays NaN.
ATTNFUSE_INLINE Floats exp_nonpositive(Floats x) {
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr float kRound = 0x1.8p23f + 127;
  const Floats log2_e = splat(1.44269504f);
  x = max(splat(-88), x);  // whose exponent field comes out as 0
  const Floats whole = fma(x, log2_e, splat(kRound));
  const Floats fraction = fma(x, log2_e, kRound - whole);

  // A minimax fit of 2^fraction on [-1/2, 1/2].
  Floats y = splat(0.00132647285f);
  y = fma(y, fraction, splat(0.00967151299f));
  y = fma(y, fraction, splat(0.0555073358f));
  y = fma(y, fraction, splat(0.240222424f));
  y = fma(y, fraction, splat(0.693147004f));
  y = fma(y, fraction, splat(1));
  return y * (Floats)((Words)whole << 23);
}

ATTNFUSE_INLINE Floats tanh(Floats x) {
  const Floats size = abs(x);
  const Floats decay = exp_nonpositive(-2 * size);
  const Floats far = (1 - decay) / (1 + decay);

  // Near 0, `1 - decay` cancels. This is a minimax fit of (tanh(x) / x - 1) / x^2 on [0, 5/8].
  const Floats square = x * x;
  Floats y = splat(-0.00570498174f);
  y = fma(y, square, splat(0.0206390824f));
  y = fma(y, square, splat(-0.0537397154f));
  y = fma(y, square, splat(0.133314416f));
  y = fma(y, square, splat(-0.333332807f));
  const Floats near = fma(y * square, x, x);
  return size < 0.625f ? near : (Floats)((Words)far | ((Words)x & 0x80000000));
}

}  // namespace
}  // namespace attnfuse
