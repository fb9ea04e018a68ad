// The one routine behind every matrix product, and its register tiles.
#pragma once

#include "../vectors/formats.h"
#include "../vectors/prefetch.h"
#include "../vectors/simd.h"
#include "matrix_gemm.h"

namespace attnfuse {
namespace {

// A register tile's sums and operands must fit in sixteen registers, or in the thirty-two that
// AVX-512 and NEON have.
#if ATTNFUSE_LANES == 16 || defined(ATTNFUSE_NEON)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int tile_rows(int vectors) { return vectors == kTileVectors ? 6 : 8; }

// Calls `run<kVectors>()` with kVectors = `vectors`, so that a narrow tile does no idle work.
template <int kVectors = kTileVectors>
ATTNFUSE_INLINE void with_vectors(int64_t vectors, auto run) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_vectors<kVectors - 1>(vectors, run);
  }
  run.template operator()<kVectors>();
}

// A longer dot product is summed in several runs, which keeps it accurate and its operand in L1.
constexpr int64_t kMaxRunLength = 128;

// One row of a matrix that is a tile wide.
using Strip = Floats[kTileVectors];

inline float* floats(Strip* strips) { return reinterpret_cast<float*>(strips); }

ATTNFUSE_INLINE void fill(Strip& strip, float value) {
  ATTNFUSE_UNROLL for (Floats& each : strip) each = splat(value);
}

// Packs strips for a sum over them, in place. A missing last strip counts as zeros.
template <class Format>
void pack_strips(Strip* strips, int64_t count, int vectors) {
  if constexpr (Format::kDepth == 2) {
    if (count % 2) fill(strips[count], 0);
    for (int64_t n = 0; n < count; n += 2) {
      for (int v = 0; v < vectors; ++v) {
        strips[n / 2][v] = Format::pack({strips[n][v], strips[n + 1][v]});
      }
    }
  }
}

ATTNFUSE_INLINE Rows rows_of_strips(const Strip* strips) {
  return {reinterpret_cast<const float*>(strips), kTileWidth};
}

template <class Format, int kRows, int kVectors, class Finish>
ATTNFUSE_INLINE void multiply_tile(const Scalars& a, Rows b, int64_t first_row, int64_t words,
                                   Prefetcher& ahead, const Finish& finish) {
  Floats sums[kRows][kVectors] = {};
  const float* column = a.from(first_row, 0).data;
  // With few queries, memory sets the pace, and must be kept busy within a tile too.
  const int64_t interval = max<int64_t>(ahead.work_per_step / (kRows * kVectors), 4);
  for (int64_t left = words; left > 0; left -= interval) {
    int64_t steps = min(left, interval);
    ahead.step(steps * kRows * kVectors);
    // Unrolled, GCC would move sums between registers, and one of them to the stack.
    _Pragma("GCC unroll 1") for (; steps; --steps, column += a.depth_stride, b.data += b.pitch) {
      Floats across[kVectors];
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        across[v] = in_register(load<Floats>(b.data + v * kLanes));
      }
      ATTNFUSE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats scalar = splat(load<float>(column + r * a.row_stride));
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Format::multiply_add(scalar, across[v], sums[r][v]);
        }
      }
    }
  }
  ATTNFUSE_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) finish(first_row + r, v, sums[r][v]);
  }
}

// sums = the dot product of a and b in each lane, added up in the order that `multiply` uses.
template <class Format>
void multiply_lanes(const Strip* a, const Strip* b, int64_t depth, int vectors, Strip& sums) {
  for (int v = 0; v < vectors; ++v) {
    sums[v] = Floats{};
    for (int64_t first = 0; first < depth; first += kMaxRunLength) {
      const int64_t begin = first / Format::kDepth;
      const int64_t end = words_of<Format>(min(depth, first + kMaxRunLength));
      Floats run = {};
      if constexpr (Format::kOnMatrixUnit) {
        run = diagonal_of_product(rows_of_strips(a).from(begin, v * kLanes),
                                  rows_of_strips(b).from(begin, v * kLanes), end - begin);
      } else {
        for (int64_t word = begin; word < end; ++word) {
          run = Format::multiply_add(a[word][v], b[word][v], run);
        }
      }
      sums[v] += run;
    }
  }
}

// Computes a[rows, depth] * b[depth, kVectors * kLanes], and hands each vector of the result to
// `finish(row, vector, sum)` straight from its register.
template <class Format, int kVectors, class Finish>
ATTNFUSE_INLINE void multiply(Scalars a, Rows b, int64_t rows, int64_t depth, Prefetcher& ahead,
                              Finish finish) {
  constexpr int kRows = tile_rows(kVectors);
  const int64_t words = words_of<Format>(depth);
  if constexpr (Format::kOnMatrixUnit) {
    return multiply_squares<kVectors>(a, b, rows, words, ahead, finish);
  }
  int64_t row = 0;
  // Fewer than four rows can't hide the multiply-add's latency, so 8 rows go as 4 + 4, not 6 + 2.
  for (; rows - row >= kRows && (kRows == 8 || rows - row != 8); row += kRows) {
    multiply_tile<Format, kRows, kVectors>(a, b, row, words, ahead, finish);
  }
  for (; rows - row >= 4; row += 4)
    multiply_tile<Format, 4, kVectors>(a, b, row, words, ahead, finish);
  for (; rows - row >= 2; row += 2)
    multiply_tile<Format, 2, kVectors>(a, b, row, words, ahead, finish);
  if (row < rows) multiply_tile<Format, 1, kVectors>(a, b, row, words, ahead, finish);
}

// Cuts a head dim into runs of a tile's width at most, as evenly as it goes, and calls
// `run<kVectors>(first dim)` for each.
ATTNFUSE_INLINE void for_each_chunk(int64_t dims, auto run) {
  for (int64_t first = 0, left = ceil_div(dims, kLanes); left > 0;) {
    const int64_t vectors =
        left == kTileVectors + 1 ? ceil_div(left, 2) : min<int64_t>(left, kTileVectors);
    with_vectors(vectors, [&]<int kVectors>() { run.template operator()<kVectors>(first); });
    first += vectors * kLanes, left -= vectors;
  }
}

}  // namespace
}  // namespace attnfuse
