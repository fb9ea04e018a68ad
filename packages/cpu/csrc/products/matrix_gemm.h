// `multiply`, on the matrix unit. Its left operand must be row-major.
#pragma once

#include "../vectors/prefetch.h"
#include "matrix_unit.h"

namespace attnfuse {
namespace {

// Calls `run<0>()` to `run<kCount - 1>()`. An instruction has its squares' numbers built in.
template <int kCount>
ATTNFUSE_INLINE void for_each_square(auto run) {
  if constexpr (kCount > 1) for_each_square<kCount - 1>(run);
  run.template operator()<kCount - 1>();
}

// Copies a column-major left operand, in whole vectors, to the row-major order that AMX needs.
inline Scalars transposed(Scalars a, int64_t rows, int64_t words, float* to, int64_t pitch) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t word = 0; word < words; word += kLanes) {
      Floats square[kLanes];
      ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) {
        square[n] = load<Floats>(a.from(row, word + n).data);
      }
      transpose(square);
      ATTNFUSE_UNROLL for (int r = 0; r < kLanes; ++r)
          store(to + (row + r) * pitch + word, square[r]);
    }
  }
  return {to, pitch, 1};
}

// The first square of `a`: in place if it is whole, and otherwise in `copy`. Words past the depth
// must be zeros on both sides, as anything else might be NaN.
ATTNFUSE_INLINE Rows left_square(Scalars a, int64_t rows, int64_t words, Floats (&copy)[kLanes]) {
  if (rows >= kLanes && words >= kLanes) return {a.data, a.row_stride};
  for (int r = 0; r < min<int64_t>(rows, kLanes); ++r) {
    const float* const row = a.from(r, 0).data;
    copy[r] = words < kLanes ? load_first<Floats>(row, words * sizeof(float)) : load<Floats>(row);
  }
  return {reinterpret_cast<const float*>(copy), kLanes};
}

// The dot product of a and b in each lane, as the diagonal of a product: only the unit itself is
// sure to round as it does in `multiply_squares`.
inline Floats diagonal_of_product(Rows a, Rows b, int64_t words) {
  Floats left[kLanes], right[kLanes], diagonal = {};
  clear_square<0>();
  for (int64_t word = 0; word < words; word += kLanes) {
    for (int n = 0; n < kLanes; ++n) {
      left[n] = word + n < words ? load<Floats>(a.from(word + n).data) : Floats{};
      right[n] = word + n < words ? load<Floats>(b.from(word + n).data) : Floats{};
    }
    transpose(left);
    load_square<1>({reinterpret_cast<const float*>(left), kLanes});
    load_square<2>({reinterpret_cast<const float*>(right), kLanes});
    add_product<0, 1, 2>();
  }
  store_square<0>(reinterpret_cast<float*>(left), kLanes);
  for (int n = 0; n < kLanes; ++n) diagonal[n] = left[n][n];
  return diagonal;
}

template <int kVectors, class Finish>
ATTNFUSE_INLINE void multiply_squares(Scalars a, Rows b, int64_t rows, int64_t words,
                                      Prefetcher& ahead, const Finish& finish) {
  constexpr int kLeft = 4, kRight = 5, kRights = kSquares - kRight;  // The sums come first.
  constexpr int kWidth = kVectors * kLanes;
  Floats left_copy[kLanes], last_of_b[kLanes][kVectors], sums[kLanes][kVectors];
  const int64_t whole = words - words % kLanes;
  for (int n = 0; whole < words && n < kLanes; ++n) {
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
      last_of_b[n][v] =
          whole + n < words ? load<Floats>(b.from(whole + n, v * kLanes).data) : Floats{};
    }
  }

  // Each turn starts the product for 16 rows, and hands out the last 16 while that runs.
  for (int64_t row = 0; row < rows + kLanes; row += kLanes) {
    if (row < rows) {
      for_each_square<kVectors>([]<int kSums>() { clear_square<kSums>(); });
      for (int64_t word = 0; word < words; word += kLanes) {
        load_square<kLeft>(left_square(a.from(row, word), rows - row, words - word, left_copy));
        const Rows right =
            word < whole ? b.from(word) : Rows{reinterpret_cast<float*>(last_of_b), kWidth};
        for_each_square<kVectors>([&]<int kSums>() {
          load_square<kRight + kSums % kRights>(right.from(0, kSums * kLanes));
          add_product<kSums, kLeft, kRight + kSums % kRights>();
        });
      }
      ahead.step(min<int64_t>(rows - row, kLanes) * kVectors * words);
    }
    for (int64_t r = max<int64_t>(row - kLanes, 0); r < min(row, rows); ++r) {
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) finish(r, v, sums[r % kLanes][v]);
    }
    if (row >= rows) return;
    for_each_square<kVectors>([&]<int kSums>() {
      store_square<kSums>(reinterpret_cast<float*>(&sums[0][kSums]), kWidth);
    });
  }
}

}  // namespace
}  // namespace attnfuse
