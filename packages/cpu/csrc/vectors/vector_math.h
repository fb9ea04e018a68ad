// Elementwise functions, within about two units in the last place unless they say otherwise.
#pragma once

#include "simd.h"

namespace attnfuse {
namespace {

using Doubles = double __attribute__((vector_size(8 * kLanes)));

constexpr float kLog2E = 1.44269504f;

// e^x for x <= 0, and for what rounding leaves just above. -inf gives exactly 0, 0 gives exactly 1,
// and NaN stays NaN. It takes several vectors in step, because each is one long dependency chain.
template <int kCount>
ATTNFUSE_INLINE void exp_nonpositive(Floats (&x)[kCount]) {
  // A minimax fit of 2^fraction on [-1/2, 1/2].
  constexpr float kFit[] = {0.00132647285f, 0.00967151299f, 0.0555073358f,
                            0.240222424f,   0.693147004f,   1};
  const Floats log2_e = splat(kLog2E);
  Floats whole[kCount], fraction[kCount];
  ATTNFUSE_UNROLL for (int n = 0; n < kCount; ++n) {
    x[n] = max(splat(-88), x[n]);  // whose exponent field comes out as 0
    whole[n] = fma(x[n], log2_e, splat(kToExponent));
  }
  ATTNFUSE_UNROLL for (int n = 0; n < kCount; ++n) {
    fraction[n] = fma(x[n], log2_e, kToExponent - whole[n]);
    x[n] = splat(kFit[0]);
  }
  ATTNFUSE_UNROLL for (int step = 1; step < 6; ++step) {
    ATTNFUSE_UNROLL for (int n = 0; n < kCount; ++n) x[n] =
        fma(x[n], fraction[n], splat(kFit[step]));
  }
  ATTNFUSE_UNROLL for (int n = 0; n < kCount; ++n) x[n] *= (Floats)((Words)whole[n] << 23);
}

// The same in half the steps, within 1e-4: a fortieth of what rounding it to bfloat16 may add.
ATTNFUSE_INLINE Floats rough_exp_nonpositive(Floats x) {
  const Floats power = x * kLog2E, fraction = above_floor(power);
  Floats y = splat(0.077066965f);  // A minimax fit of 2^fraction on [0, 1].
  y = fma(y, fraction, splat(0.227645076f));
  y = fma(y, fraction, splat(0.695116767f));
  return times_two_to_floor(fma(y, fraction, splat(1)), power);
}

ATTNFUSE_INLINE Floats exp_nonpositive(Floats x) {
  Floats one[] = {x};
  exp_nonpositive(one);
  return one[0];
}

// addend + log(x), rounded only once. x is positive and normal, or else the addend is -inf.
ATTNFUSE_INLINE Floats plus_log(Floats addend, Floats x) {
  // x = 2^exponent * m, with m between sqrt(1/2) and sqrt(2).
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)exponent << 23));
  // log(m) = 2 atanh(t), whose series converges fast for so small a t. NaN comes back in by x * 0.
  const Floats t = (m - 1) / (m + 1), t2 = t * t;
  const Floats tail = t2 * (2.f / 3 + t2 * (2.f / 5 + t2 * (2.f / 7 + t2 * (2.f / 9))));
  const Floats log_m = fma(t, tail, t + t) + x * 0;
  const Doubles sum = __builtin_convertvector(addend, Doubles) +
                      (__builtin_convertvector(exponent, Doubles) * 0.6931471805599453 +
                       __builtin_convertvector(log_m, Doubles));
  return __builtin_convertvector(sum, Floats);
}

// Unlike those above, these take any float.
ATTNFUSE_INLINE Floats exp_of_any(Floats x) {
  const Floats small = exp_nonpositive(-abs(x));
  return x > 0 ? 1 / small : small;
}

ATTNFUSE_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(-abs(x));
  return (x > 0 ? 1 : small) / (1 + small);
}

ATTNFUSE_INLINE Floats log_of_any(Floats x) {
  const Floats special = x < 0 ? __builtin_nanf("") : x < 1 ? -kInfinity : x;
  return ((x >= 0x1p-126f) & (x < kInfinity)) ? plus_log(Floats{}, x) : special;
}

// C's fmod, which is exact. So is this in double, while the quotient has few enough bits.
ATTNFUSE_INLINE Floats truncated_remainder(Floats a, Floats b) {
  const Ints is_small = (abs(a) < abs(b) * 0x1p24f) & (abs(b) < kInfinity);
  if (any(~is_small)) {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = __builtin_fmodf(a[lane], b[lane]);
    return a;
  }
  const Doubles x = __builtin_convertvector(a, Doubles), y = __builtin_convertvector(b, Doubles);
  const Doubles whole = __builtin_convertvector(__builtin_convertvector(x / y, Ints), Doubles);
  const Floats rest = __builtin_convertvector(x - whole * y, Floats);
  return (Floats)((Words)rest | ((Words)a & 0x80000000));
}

// x -> limit * tanh(x / limit).
struct SoftCap {
  explicit SoftCap(float limit) : limit(limit), inverse(1 / limit) {}

  // Past 5/8 of the limit.
  ATTNFUSE_INLINE Ints is_far(Floats x) const { return square(x) >= 0.390625f; }

  // Right unless `is_far`. The polynomial is a minimax fit of (tanh(t) / t - 1) / t^2.
  ATTNFUSE_INLINE Floats near(Floats x) const {
    const Floats t2 = square(x);
    Floats y = splat(-0.00570498174f);
    y = fma(y, t2, splat(0.0206390824f));
    y = fma(y, t2, splat(-0.0537397154f));
    y = fma(y, t2, splat(0.133314416f));
    y = fma(y, t2, splat(-0.333332807f));
    return fma(y * t2, x, x);
  }

  ATTNFUSE_INLINE Floats operator()(Floats x) const {
    const Floats decay = exp_nonpositive(-2 * abs(x * inverse));
    const Floats far = limit * ((1 - decay) / (1 + decay));  // Near 0, the numerator cancels.
    return is_far(x) ? (Floats)((Words)far | ((Words)x & 0x80000000)) : near(x);
  }

 private:
  ATTNFUSE_INLINE Floats square(Floats x) const { return (x * inverse) * (x * inverse); }

  const float limit, inverse;
};

}  // namespace
}  // namespace attnfuse
