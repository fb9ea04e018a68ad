// Turns tokens into what a cache stores, to the same bits as attnfuse_ops/cache/storage.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "../vectors/rows.h"

namespace attnfuse {
namespace {

// As in attnfuse_core/bookkeeping.py.
constexpr int64_t kFirstCenterToken = 1, kCenterGain = 2;

struct Place {
  int64_t page, head, offset;
  char* in(const View& pool) const { return address(pool, page, head, offset); }
};

void copy_token(const View& pool, int64_t dims, Place from, Place to) {
  std::memmove(to.in(pool), from.in(pool), dims * size_of_float(pool.dtype));
  if (pool.scales) copy_token(*pool.scales, 1, from, to);
}

// The center of a sequence whose first step has `count` keys. `scratch` has room for three rows.
void find_center(const View& k, const char* first, int64_t count, int64_t dims, float* scratch,
                 char* center) {
  const int64_t pitch = round_up(dims, kLanes);
  for (int64_t n = 0; n < 3; ++n) {
    const char* key = first + min(kFirstCenterToken + n, count - 1) * k.strides[2];
    read_row(k, key, dims, scratch + n * pitch);
  }
  std::replace_if(scratch, scratch + 3 * pitch, [](float x) { return !std::isfinite(x); }, 0);
  for (int64_t dim = 0; dim < dims; ++dim) {
    const float a = scratch[dim], b = scratch[pitch + dim];
    store(center + dim * sizeof(float), std::clamp(scratch[2 * pitch + dim], min(a, b), max(a, b)));
  }
}

float scale_of(const float* row, int64_t dims, DType storage) {
  Ints sizes = {};  // As integers, magnitudes keep their order, and NaN is the greatest.
  for (int64_t n = 0; n < dims; n += kLanes) sizes = max(sizes, (Ints)abs(load<Floats>(row + n)));
  for (int lane = 1; lane < kLanes; ++lane) sizes[0] = max(sizes[0], sizes[lane]);
  const float step = storage == DType::kInt8 ? 1.0 / 127 : 1.0 / 448;
  return max(std::numeric_limits<float>::min(), load<float>(&sizes) * step);
}

// Writes one row of `tokens` to a place in a pool. `center` is null, or padded with zeros.
void store_token(const View& tokens, const char* token, const float* center, int64_t dims,
                 float* scratch, const View& pool, Place place) {
  char* const to = place.in(pool);
  if (tokens.dtype == pool.dtype && tokens.strides[3] == size_of_float(pool.dtype)) {
    return void(std::memmove(to, token, dims * tokens.strides[3]));
  }
  float* row = scratch;
  read_row(tokens, token, dims, row);
  if (!pool.scales) return write_row(pool, row, 1, dims, to);

  float scale = scale_of(row, dims, pool.dtype);
  if (center) {
    float* const relative = row + round_up(dims, kLanes);
    for (int64_t n = 0; n < dims; n += kLanes) {
      store(relative + n, load<Floats>(row + n) - load<Floats>(center + n));
    }
    const float finer = scale_of(relative, dims, pool.dtype);
    if (finer * kCenterGain < scale) row = relative, scale = -finer;
  }
  store(place.in(*pool.scales), scale);
  for (int64_t n = 0; n < dims; n += kLanes) store(row + n, load<Floats>(row + n) / scale);
  pool.dtype == DType::kInt8 ? write_as<Int8>(row, 1, dims, to)
                             : write_as<Float8>(row, 1, dims, to);
}

}  // namespace
}  // namespace attnfuse
