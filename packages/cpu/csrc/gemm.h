// The one register-tile routine behind every matrix product, and the operand formats it takes.
#pragma once

#include "rows.h"
#include "simd.h"

namespace attnfuse {
namespace {

// 6 x 2 sums fill sixteen registers, with their operands. AVX-512 has thirty-two.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileWidth = kTileVectors * kLanes;

// One row of a matrix that is a tile wide.
using Strip = Floats[kTileVectors];

// A format says how operands lie in 32-bit words: `kDepth` steps of the summed axis share a word.
// `pack` joins that many vectors lane by lane, and `pack_row` joins neighbours within a row.
struct Float32Format {
  static constexpr int kDepth = 1;
  static ATTNFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fma(a, b, c); }
  static ATTNFUSE_INLINE Floats pack(const Floats (&steps)[1]) { return steps[0]; }
  static void pack_row(float*, int64_t) {}
};

struct BFloat16Format {
  static constexpr int kDepth = 2;
  static ATTNFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return dot_bfloat16_pairs(a, b, c);
  }
  static ATTNFUSE_INLINE Floats pack(const Floats (&steps)[2]) {
    constexpr uint32_t kHalf = 0x8000;
    return (Floats)(((Words)steps[0] + kHalf) >> 16 | (((Words)steps[1] + kHalf) & 0xffff0000));
  }
  // Only for values that came from bfloat16, so there is nothing to round.
  static void pack_row(float* row, int64_t count) {
    for (int64_t n = 0; n < count; n += kLanes) {
      store(row + n / 2, __builtin_convertvector(load<Words>(row + n) >> 16, Halves));
    }
  }
};

// Packs a matrix whose rows are the summed axis, in place. A missing last row counts as zeros.
template <class Format>
void pack_rows(float* matrix, int64_t rows, int64_t columns, int64_t pitch) {
  if constexpr (Format::kDepth > 1) {
    for (int64_t row = 0; row < rows; row += Format::kDepth) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        Floats steps[Format::kDepth] = {};
        for (int n = 0; n < Format::kDepth && row + n < rows; ++n) {
          steps[n] = load<Floats>(matrix + (row + n) * pitch + column);
        }
        store(matrix + row / Format::kDepth * pitch + column, Format::pack(steps));
      }
    }
  }
}

// The left operand of a product. Its words are broadcast one by one, so it may lie either way.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <class Format, int kRows, class Finish>
ATTNFUSE_INLINE void multiply_tile(const Scalars& a, const Strip* b, int64_t first_row,
                                   int64_t words, const Finish& finish) {
  Floats sums[kRows][kTileVectors] = {};
  const float* column = a.data + first_row * a.row_stride;
  _Pragma("GCC unroll 4") for (int64_t word = 0; word < words; ++word, column += a.depth_stride) {
    ATTNFUSE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scalar = splat(column[r * a.row_stride]);
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] = Format::multiply_add(scalar, b[word][v], sums[r][v]);
      }
    }
  }
  ATTNFUSE_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) finish(first_row + r, v, sums[r][v]);
  }
}

// Computes a[rows, depth] * b[depth, kTileWidth], and hands each vector of the result to
// `finish(row, vector, sum)` straight from its register.
template <class Format, class Finish>
ATTNFUSE_INLINE void multiply(Scalars a, const Strip* b, int64_t rows, int64_t depth,
                              Finish finish) {
  const int64_t words = ceil_div(depth, Format::kDepth);
  int64_t row = 0;
  // Fewer than four rows can't hide the multiply-add's latency, so 8 rows go as 4 + 4, not 6 + 2.
  for (; rows - row >= kTileRows && rows - row != 8; row += kTileRows) {
    multiply_tile<Format, kTileRows>(a, b, row, words, finish);
  }
  for (; rows - row >= 4; row += 4) multiply_tile<Format, 4>(a, b, row, words, finish);
  for (; row < rows; ++row) multiply_tile<Format, 1>(a, b, row, words, finish);
}

}  // namespace
}  // namespace attnfuse
