// The vector types. Every vector intrinsic is in this file, each beside a portable form of the same
// thing.
#pragma once

#include <stdint.h>

#if defined(__AVX2__)
// GCC 12 warns about the undefined operands that its own AVX-512 intrinsics pass.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(ATTNFUSE_NEON)
#include <arm_neon.h>
#endif

#define ATTNFUSE_INLINED __attribute__((always_inline))  // for a lambda
#define ATTNFUSE_INLINE inline ATTNFUSE_INLINED
#define ATTNFUSE_UNROLL _Pragma("GCC unroll 32")
// No iteration of the loop reads what another one writes.
#if defined(__clang__)
#define ATTNFUSE_NO_OVERLAP _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"  // It is only a hint.
#else
#define ATTNFUSE_NO_OVERLAP _Pragma("GCC ivdep")
#endif

namespace attnfuse {
namespace {

constexpr int kLanes = ATTNFUSE_LANES;
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
// Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
constexpr float kToExponent = 0x1.8p23f + 127;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using WordPairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// For scalars and vectors alike. If either operand is NaN, the result is `b`.
template <class T>
ATTNFUSE_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
ATTNFUSE_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

#if defined(__AVX512F__)
ATTNFUSE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
ATTNFUSE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif

constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

template <class T>
ATTNFUSE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
ATTNFUSE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The same for only the first bytes of a vector. The rest load as zeros.
template <class T>
ATTNFUSE_INLINE T load_first(const void* from, int64_t bytes) {
#if defined(__AVX512BW__)
  const __m512i all = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  return load<T>(&all);
#else
  T value = {};
  __builtin_memcpy(&value, from, bytes);
  return value;
#endif
}
template <class T>
ATTNFUSE_INLINE void store_first(void* to, T value, int64_t bytes) {
#if defined(__AVX512BW__)
  __m512i all = {};
  store(&all, value);
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, all);
#else
  __builtin_memcpy(to, &value, bytes);
#endif
}

// Subtracting zero keeps every value, -0 too, so this compiles to a bare broadcast.
ATTNFUSE_INLINE Floats splat(float x) { return x - Floats{}; }
ATTNFUSE_INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// 0, 1, 2...
ATTNFUSE_INLINE Ints lane_numbers() {
  Ints numbers;
  ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) numbers[n] = n;
  return numbers;
}

// Stops GCC from loading a vector again for each instruction that uses it.
ATTNFUSE_INLINE Floats in_register(Floats x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Stops GCC from keeping a register for each constant offset from a pointer.
ATTNFUSE_INLINE const char* in_register(const char* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

ATTNFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(ATTNFUSE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Each lane of `a` and `b` holds two bfloat16; adds both products to that lane of `c`.
ATTNFUSE_INLINE Floats dot_bfloat16_pairs(Floats a, Floats b, Floats c) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  c = fma((Floats)((Words)a & 0xffff0000), (Floats)((Words)b & 0xffff0000), c);
  return fma((Floats)((Words)a << 16), (Floats)((Words)b << 16), c);
#endif
}

// x - floor(x) and y * 2^floor(x), for x below 128. Far below 0, -inf included, both give 0.
#if defined(__AVX512DQ__)
ATTNFUSE_INLINE Floats above_floor(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
ATTNFUSE_INLINE Floats times_two_to_floor(Floats y, Floats x) { return _mm512_scalef_ps(y, x); }
#else
ATTNFUSE_INLINE Floats floor_as_exponent(Floats x) {
  const Floats nearest = x + kToExponent;
  return nearest - kToExponent > x ? nearest - 1 : nearest;
}
ATTNFUSE_INLINE Floats above_floor(Floats x) {
  return x < -127 ? 0 : x - (floor_as_exponent(x) - kToExponent);
}
ATTNFUSE_INLINE Floats times_two_to_floor(Floats y, Floats x) {
  return x < -127 ? 0 : y * (Floats)((Words)floor_as_exponent(x) << 23);
}
#endif

// The full products of the low words of each pair.
ATTNFUSE_INLINE WordPairs multiply_low_words(WordPairs a, uint32_t b) {
#if defined(__AVX512F__)
  return (WordPairs)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b));
#elif defined(__AVX2__)
  return (WordPairs)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
#else
  return (a & 0xffffffff) * b;
#endif
}

ATTNFUSE_INLINE Words widen(Halves x) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

ATTNFUSE_INLINE Words widen(Bytes x) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32((__m128i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x));
#else
  return __builtin_convertvector(x, Words);
#endif
}

ATTNFUSE_INLINE Floats from_int8(Bytes x) {
#if defined(__AVX512F__)
  const Ints wide = (Ints)_mm512_cvtepi8_epi32((__m128i)x);
#elif defined(__AVX2__)
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x));
#else
  const Ints wide = (Ints)(widen(x) << 24) >> 24;
#endif
  return __builtin_convertvector(wide, Floats);
}

ATTNFUSE_INLINE Floats from_bfloat16(Halves x) { return (Floats)(widen(x) << 16); }

ATTNFUSE_INLINE Halves to_bfloat16(Floats x) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x;
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves);
#endif
}

constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

ATTNFUSE_INLINE Floats from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#elif defined(ATTNFUSE_NEON)
  return vcvt_f32_f16((float16x4_t)x);
#else
  const Words bits = widen(x), size = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  const Words finite = size < 0x400 ? subnormal : (size << 13) + kFloat16Rebias;
  return (Floats)((size < 0x7c00 ? finite : size << 13 | 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

// E4M3 is float16 with a bit less of exponent, and so 2^8 times as large. Its last value is NaN.
ATTNFUSE_INLINE Floats from_float8(Bytes x) {
#if defined(__AVX512F__)
  const Halves wide = (Halves)_mm256_cvtepu8_epi16((__m128i)x);
#else
  const Halves wide = __builtin_convertvector(x, Halves);
#endif
  const Halves size = (wide & 0x7f) << 7, is_nan = (size + 0x80) & 0x4000;
  return from_float16(size | is_nan | (wide & 0x80) << 8) * 256;
}

// These two are for values within the format's range. Adding a large number does the rounding.
ATTNFUSE_INLINE Bytes to_int8(Floats x) {
  return __builtin_convertvector((Words)(x + 0x1.8p23f), Bytes);
}
ATTNFUSE_INLINE Bytes to_float8(Floats x) {
  const Words bits = (Words)abs(x);
  const Words normal = (bits - ((127 - 7) << 23) + 0x7ffff + ((bits >> 20) & 1)) >> 20;
  const Words size = abs(x) < 0x1p-6f ? (Words)(abs(x) + 0x1p14f) : normal;
  return __builtin_convertvector((x == x ? size : Words{} + 0x7f) | (Words)x >> 31 << 7, Bytes);
}

ATTNFUSE_INLINE Halves to_float16(Floats x) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(ATTNFUSE_NEON)
  return (Halves)vcvt_f16_f32(x);
#else
  const Floats size = abs(x);
  const Words bits = (Words)size;
  const Words normal = (bits - kFloat16Rebias + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, a float's last place is float16's smallest step, so the sum does the rounding.
  const Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  const Words special = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(result | ((Words)x >> 16 & 0x8000), Halves);
#endif
}

// Lane n of the result is lane `Pick::lane(n)` of `a` followed by `b`.
template <class Pick, int... kPicked>
ATTNFUSE_INLINE Floats shuffle(Floats a, Floats b) {
  if constexpr (sizeof...(kPicked) < kLanes) {
    return shuffle<Pick, kPicked..., Pick::lane(sizeof...(kPicked))>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kPicked...);
#else
    return __builtin_shuffle(a, b, Ints{kPicked...});
#endif
  }
}

// Of every eight 16-bit elements, takes the first or the second four, from `a` and `b` in turn.
template <int kSecond>
ATTNFUSE_INLINE Floats zip_halves(Floats a, Floats b) {
#if defined(__AVX512BW__)
  const __m512i x = (__m512i)a, y = (__m512i)b;
  return (Floats)(kSecond ? _mm512_unpackhi_epi16(x, y) : _mm512_unpacklo_epi16(x, y));
#else
  Words zipped;
  for (int n = 0; n < kLanes; ++n) {
    const int word = n / 4 * 4 + 2 * kSecond + n % 4 / 2, shift = n % 2 * 16;
    zipped[n] = (((Words)a)[word] >> shift & 0xffff) | ((Words)b)[word] >> shift << 16;
  }
  return (Floats)zipped;
#endif
}

// Lane n of the result is lane `picks[n]` of x.
ATTNFUSE_INLINE Floats permute(Floats x, Ints picks) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)picks, x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, (__m256i)picks);
#else
  Floats result;
  ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) result[n] = x[picks[n]];
  return result;
#endif
}

// One of the two rows that result from swapping the off-diagonal blocks of kSize lanes.
template <int kSize, bool kLower>
struct BlockSwap {
  static constexpr int lane(int n) { return (n & kSize ? n + kLanes - kSize : n) + kLower * kSize; }
};

// Transposes a square of vectors by swapping ever smaller blocks across its diagonal.
template <int kSize = kLanes / 2>
ATTNFUSE_INLINE void transpose(Floats (&rows)[kLanes]) {
  ATTNFUSE_UNROLL for (int r = 0; r < kLanes; ++r) {
    if (r & kSize) continue;
    const Floats upper = rows[r], lower = rows[r + kSize];
    rows[r] = shuffle<BlockSwap<kSize, false>>(upper, lower);
    rows[r + kSize] = shuffle<BlockSwap<kSize, true>>(upper, lower);
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows);
}

// In each span of lanes: the even or the odd units of one vector's span, and then of the other's.
template <int kUnit, int kSpan, bool kOdd>
struct AlternateUnits {
  static constexpr int lane(int n) {
    const int within = n % (kSpan / 2), span = n / kSpan * kSpan + n % kSpan / (kSpan / 2) * kLanes;
    return span + (within / kUnit * 2 + kOdd) * kUnit + n % kUnit;
  }
};

// Lane n of the result is the sum of the lanes of rows[n]. It adds neighbours, first within groups
// of four lanes and then of those groups, because x86 has a quick instruction for each of these.
template <int kSize = 1>
ATTNFUSE_INLINE Floats sum_each(Floats (&rows)[kLanes]) {
  constexpr int kUnit = kSize < 4 ? 1 : 4, kSpan = kSize < 4 ? 4 : kLanes;
  ATTNFUSE_UNROLL for (int r = 0; r < kLanes; r += 2 * kSize) {
    const Floats upper = rows[r], lower = rows[r + kSize];
    rows[r] = shuffle<AlternateUnits<kUnit, kSpan, false>>(upper, lower) +
              shuffle<AlternateUnits<kUnit, kSpan, true>>(upper, lower);
  }
  if constexpr (2 * kSize < kLanes) return sum_each<2 * kSize>(rows);
  return rows[0];
}

// Whether any lane is not 0.
ATTNFUSE_INLINE bool any(Ints flags) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags);
#elif defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)flags, (__m256i)flags);
#else
  int32_t found = 0;
  ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) found |= flags[n];
  return found;
#endif
}

}  // namespace
}  // namespace attnfuse
