// Measures peak FLOP/s, with a loop of independent multiply-adds and nothing else.
#pragma once

#include "../abi.h"
#include "gemm.h"

namespace attnfuse {
namespace {

inline double saturate_matrix_unit(int64_t steps, const Pool& pool) {
  constexpr int kChains = kSquares - 2;
  const Pool::Task task = [](const void* job, int64_t, char*) {
    const Floats row = splat(0.5f);
    load_square<kChains>({reinterpret_cast<const float*>(&row), 0});
    load_square<kChains + 1>({reinterpret_cast<const float*>(&row), 0});
    for (int64_t step = 0; step < *static_cast<const int64_t*>(job); ++step) {
      for_each_square<kChains>([]<int kSums>() { add_product<kSums, kChains, kChains + 1>(); });
    }
  };
  pool.run(pool, pool.threads, 0, task, &steps);
  return 4.0 * kLanes * kLanes * kLanes * kChains * steps * pool.threads;
}

template <class Format>
double saturate(int64_t steps, const Pool& pool) {
  if constexpr (Format::kOnMatrixUnit) return saturate_matrix_unit(steps, pool);
  constexpr int kChains = tile_rows(kTileVectors) * kTileVectors;
  const Pool::Task task = [](const void* job, int64_t, char* scratch) {
    const int64_t count = *static_cast<const int64_t*>(job);
    // Opaque starting values, so that the compiler can neither merge the chains nor fold them.
    volatile float opaque = 0.5f;
    const Floats a = splat(opaque);
    Floats sums[kChains];
    ATTNFUSE_UNROLL for (Floats& sum : sums) sum = splat(opaque);
    for (int64_t step = 0; step < count; ++step) {
      ATTNFUSE_UNROLL for (Floats& sum : sums) sum = Format::multiply_add(a, a, sum);
    }
    ATTNFUSE_UNROLL for (int n = 0; n < kChains; ++n) store(scratch + n * sizeof a, sums[n]);
  };
  pool.run(pool, pool.threads, kChains * sizeof(Floats), task, &steps);
  return 2.0 * Format::kDepth * kLanes * kChains * steps * pool.threads;
}

}  // namespace
}  // namespace attnfuse
