// The gradient of one block of keys or values: a sum over a task's queries.
#pragma once

#include "gemm.h"
#include "keys.h"
#include "memory.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

// gradient[key][dim] = the sum over queries of weights[key][query] * rows[query][dim].
// For v, the weights are probabilities and the rows are the output's gradient; for k, they are the
// scores' gradient and q. Here head dims lie in the lanes, a tile's width at a time.
template <class Format>
class KeyGradient {
 public:
  KeyGradient(int64_t dims, int64_t tiles, Arena& arena)
      : dims_(dims),
        chunks_(ceil_div(dims, kTileWidth)),
        queries_(tiles * kTileWidth),
        weight_pitch_(padded_pitch(queries_ / Format::kDepth)),
        pitch_(padded_pitch(chunks_ * kTileWidth)),
        rows_(arena.take<Strip>(chunks_ * queries_)),
        weights_(arena.take<float>(kBlockKeys * weight_pitch_)),
        gradient_(arena.take<float>(kBlockKeys * pitch_)) {}

  // Lanes that repeat the last query get zeros, so that it counts once.
  void read_rows(int64_t t, const QueryTile& tile, const View& view, int64_t start) {
    for (int lane = 0; lane < kTileWidth; lane += Format::kDepth) {
      const char* rows[Format::kDepth] = {};
      for (int n = 0; n < Format::kDepth && lane + n < tile.count; ++n) {
        rows[n] = tile.row(view, lane + n, start);
      }
      __builtin_memset(gradient_, 0, chunks_ * sizeof(Strip));
      if (rows[0]) Format::read_across(view, rows, dims_, gradient_);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        __builtin_memcpy(rows_[chunk * queries_ + (t * kTileWidth + lane) / Format::kDepth],
                         gradient_ + chunk * kTileWidth, sizeof(Strip));
      }
    }
  }

  // `key` counts from the start of the block.
  struct Weights {
    float* data;
    int64_t pitch;

    ATTNFUSE_INLINE void set(int64_t key, int v, Floats values) const {
      Format::store_row(data + key * pitch, v * kLanes, values);
    }
    void clear_outside(KeyRange keys, int64_t block_size) const {
      clear({0, keys.begin});
      clear({keys.end, block_size});
    }
    void clear(KeyRange keys) const {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) set(key, v, Floats{});
      }
    }
  };
  Weights weights(int64_t t) const { return {weights_ + t * kWordsPerTile, weight_pitch_}; }

  // Sums over the tiles from `first` to before `end`, for some keys of the block.
  void sum(KeyRange keys, int64_t first, int64_t end) {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      if (dims_ - chunk * kTileWidth <= kTileWidth / 2) {
        sum_chunk<kHalf>(chunk, keys, first, end);
      } else {
        sum_chunk<kTileVectors>(chunk, keys, first, end);
      }
    }
  }

  void add_to(const HeadRows& head, KeyRange block, float factor) const {
    head.for_each(block, [&](int64_t n, char* row) {
      add_row(head.view, gradient_ + n * pitch_, factor, dims_, row);
    });
  }

 private:
  static constexpr int64_t kWordsPerTile = kTileWidth / Format::kDepth;

  template <int kVectors>
  __attribute__((noinline)) void sum_chunk(int64_t chunk, KeyRange keys, int64_t first,
                                           int64_t end) {
    float* to = gradient_ + keys.begin * pitch_ + chunk * kTileWidth;
    multiply<Format, kVectors>({weights(first).data + keys.begin * weight_pitch_, weight_pitch_, 1},
                               rows_ + chunk * queries_ + first * kWordsPerTile, keys.size(),
                               (end - first) * kTileWidth, nullptr,
                               [to, pitch = pitch_](int64_t key, int v, Floats sum) {
                                 store(to + key * pitch + v * kLanes, sum);
                               });
  }

  const int64_t dims_, chunks_, queries_, weight_pitch_, pitch_;
  Strip* const rows_;      // [chunk of dims][query]
  float* const weights_;   // [key][query]
  float* const gradient_;  // [key][dim]
};

}  // namespace
}  // namespace attnfuse
