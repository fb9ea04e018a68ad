// How the operands of a product lie in 32-bit words: `kDepth` steps of the summed axis share one.
//
// `read` copies a tensor's row for a sum along it, padded with zeros to whole vectors, and
// `read_across` copies `kDepth` rows for a sum over them; a null row counts as zeros. `pack` and
// `store_row` are the same two for float32 results: across vectors, and along one. `exponentiate`
// makes softmax's weights, as accurately as the format keeps them.
#pragma once

#include "rows.h"
#include "simd.h"
#include "vector_math.h"

namespace attnfuse {
namespace {

// The left operand of a product. Its words are broadcast one by one, so it may lie either way.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;

  Scalars from(int64_t row, int64_t word) const {
    return {data + row * row_stride + word * depth_stride, row_stride, depth_stride};
  }
};

// Rows of words, `pitch` apart. As a right operand there is a row for each step of the sum.
struct Rows {
  const float* data;
  int64_t pitch;

  Rows from(int64_t row, int64_t column = 0) const { return {data + row * pitch + column, pitch}; }
};

struct Float32Format {
  static constexpr bool kOnMatrixUnit = false;
  static constexpr int kDepth = 1;
  static constexpr DType kStored = DType::kFloat32;

  static ATTNFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fma(a, b, c); }
  template <int kCount>
  static ATTNFUSE_INLINE void exponentiate(Floats (&x)[kCount]) {
    exp_nonpositive(x);
  }

  static ATTNFUSE_INLINE void read(const View& view, const char* row, int64_t count, float* to) {
    read_row(view, row, count, to);
  }
  static ATTNFUSE_INLINE void read_across(const View& view, const char* const (&rows)[1],
                                          int64_t count, float* to) {
    read_row(view, rows[0], count, to);
  }

  static ATTNFUSE_INLINE Floats pack(const Floats (&steps)[1]) { return steps[0]; }
  static ATTNFUSE_INLINE Floats unpack(Floats word, int) { return word; }
  static ATTNFUSE_INLINE void store_row(float* row, int64_t column, Floats x) {
    store(row + column, x);
  }
};

// Only for bfloat16 tensors, whose bits it keeps.
struct BFloat16Format {
#if defined(ATTNFUSE_MATRIX_UNIT)
  static constexpr bool kOnMatrixUnit = true;
#else
  static constexpr bool kOnMatrixUnit = false;
#endif
  static constexpr int kDepth = 2;
  static constexpr DType kStored = DType::kBFloat16;

  static ATTNFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return dot_bfloat16_pairs(a, b, c);
  }
  template <int kCount>
  static ATTNFUSE_INLINE void exponentiate(Floats (&x)[kCount]) {
    ATTNFUSE_UNROLL for (Floats& each : x) each = rough_exp_nonpositive(each);
  }

  static ATTNFUSE_INLINE void read(const View& view, const char* row, int64_t count, float* to) {
    const int64_t stride = view.strides[3];
    int64_t n = 0;
    for (; stride == 2 && n + 2 * kLanes <= count; n += 2 * kLanes) {
      store(to + n / 2, load<Words>(row + 2 * n));
    }
    if (n == count) return;
    store(to + (count - 1) / (2 * kLanes) * kLanes, Words{});
    for (; stride == 2 && n + kLanes <= count; n += kLanes) {
      store(to + n / 2, load<Halves>(row + 2 * n));
    }
    for (; n < count; ++n) reinterpret_cast<uint16_t*>(to)[n] = load<uint16_t>(row + n * stride);
  }

  static ATTNFUSE_INLINE void read_across(const View& view, const char* const (&rows)[2],
                                          int64_t count, float* to) {
    const auto [low, high] = rows;
    const int64_t stride = view.strides[3];
    int64_t n = 0;
    for (; high && stride == 2 && n + kLanes <= count; n += kLanes) {
      store(to + n, widen(load<Halves>(low + 2 * n)) | widen(load<Halves>(high + 2 * n)) << 16);
    }
    if (n < count) store(to + (count - 1) / kLanes * kLanes, Words{});
    for (; !high && stride == 2 && n + kLanes <= count; n += kLanes) {
      store(to + n, widen(load<Halves>(low + 2 * n)));
    }
    for (; n < count; ++n) {
      const uint32_t upper = high ? load<uint16_t>(high + n * stride) : 0;
      store(to + n, load<uint16_t>(low + n * stride) | upper << 16);
    }
  }

  static ATTNFUSE_INLINE Floats pack(const Floats (&steps)[2]) {
    return (Floats)(((Words)steps[0] + kHalf) >> 16 | (((Words)steps[1] + kHalf) & 0xffff0000));
  }
  static ATTNFUSE_INLINE Floats unpack(Floats word, int step) {
    return (Floats)(step ? (Words)word & 0xffff0000 : (Words)word << 16);
  }
  static ATTNFUSE_INLINE void store_row(float* row, int64_t column, Floats x) {
    store(row + column / 2, __builtin_convertvector(((Words)x + kHalf) >> 16, Halves));
  }

 private:
  static constexpr uint32_t kHalf = 0x8000;
};

template <class Format>
constexpr int64_t words_of(int64_t steps) {
  return ceil_div(steps, Format::kDepth);
}

// All ones in each element of these words that is infinite or NaN.
template <class Format>
ATTNFUSE_INLINE Words non_finite(Words x) {
  const Words upper = (Words)((x & 0x7f800000) == 0x7f800000);
  if (Format::kDepth == 1) return upper;
  return (upper & 0xffff0000) | ((Words)((x & 0x7f80) == 0x7f80) & 0xffff);
}

// For rows that `Format::read` has copied.
template <class Format>
bool has_non_finite(const float* rows, int64_t count, int64_t pitch, int64_t dims) {
  Words found = {};
  for (const float* row = rows; row < rows + count * pitch; row += pitch) {
    for (int64_t n = 0; n < words_of<Format>(dims); n += kLanes) {
      found |= non_finite<Format>(load<Words>(row + n));
    }
  }
  return any(found != 0);
}

// For rows that `Format::read_across` has copied.
template <class Format>
void zero_non_finite(float* rows, int64_t count, int64_t pitch, int64_t dims) {
  for (float* row = rows; row < rows + words_of<Format>(count) * pitch; row += pitch) {
    for (int64_t n = 0; n < dims; n += kLanes) {
      const Words x = load<Words>(row + n);
      store(row + n, x & ~non_finite<Format>(x));
    }
  }
}

// Whether `Format::read` would only copy the view's rows, in whole multiples of `words`.
template <class Format>
bool is_readable_in_place(const View& view, int64_t count, int words) {
  return view.dtype == Format::kStored && view.strides[3] * Format::kDepth == sizeof(float) &&
         count % (words * Format::kDepth) == 0;
}

}  // namespace
}  // namespace attnfuse
