// The gradient of one block of keys or values: a sum over a task's queries.
#pragma once

#include "../products/gemm.h"
#include "../tiles/keys.h"
#include "../tiles/query_tile.h"
#include "../vectors/memory.h"

namespace attnfuse {
namespace {

// gradient[key][dim] = the sum over queries of weights[key][query] * rows[query][dim].
// For v, the weights are probabilities and the rows are the output's gradient; for k, they are the
// scores' gradient and q. Head dims lie in the lanes.
template <class Format>
class KeyGradient {
 public:
  KeyGradient(int64_t dims, int64_t tiles, Arena& arena)
      : dims_(dims),
        weight_pitch_(padded_pitch(tiles * kWordsPerTile)),
        pitch_(padded_pitch(dims)),
        rows_(arena.take<float>(tiles * kWordsPerTile * pitch_)),
        weights_(arena.take<float>(kBlockKeys * weight_pitch_)),
        gradient_(arena.take<float>(kBlockKeys * pitch_)) {}

  void read_rows(int64_t t, const QueryTile& tile, const View& view, int64_t start) {
    float* to = rows_ + t * kWordsPerTile * pitch_;
    for (int lane = 0; lane < tile.count; lane += Format::kDepth, to += pitch_) {
      const char* rows[Format::kDepth] = {};
      for (int n = 0; n < Format::kDepth && lane + n < tile.count; ++n) {
        rows[n] = tile.row(view, lane + n, start);
      }
      Format::read_across(view, rows, dims_, to);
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

  // For some keys of the block, sums over `queries` from the start of the `first` tile.
  void sum(KeyRange keys, int64_t first, int64_t queries, Prefetcher& ahead) {
    const Scalars by_key = {weights(first).data + keys.begin * weight_pitch_, weight_pitch_, 1};
    const Rows rows = {rows_ + first * kWordsPerTile * pitch_, pitch_};
    float* const to = gradient_ + keys.begin * pitch_;
    for_each_chunk(dims_, [=, &ahead]<int kVectors>(int64_t dim) __attribute__((noinline)) {
      multiply<Format, kVectors>(by_key, rows.from(0, dim), keys.size(), queries, ahead,
                                 [=](int64_t key, int v, Floats sum) {
                                   store(to + key * rows.pitch + dim + v * kLanes, sum);
                                 });
    });
  }

  void add_to(const HeadRows& head, KeyRange block, float factor) const {
    head.for_each(block, [&](int64_t n, char* row) {
      add_row(head.view, gradient_ + n * pitch_, factor, dims_, row);
    });
  }

  void write_to(const HeadRows& head, KeyRange block, float factor) const {
    head.for_each(block, [&, view = head.view](int64_t n, char* row) {
      write_row(view, gradient_ + n * pitch_, factor, dims_, row);
    });
  }

  void clear(const HeadRows& head, KeyRange keys) const {
    const size_t bytes = dims_ * (head.view.dtype == DType::kFloat32 ? 4 : 2);
    if (bytes) head.for_each(keys, [=](int64_t, char* row) { __builtin_memset(row, 0, bytes); });
  }

  // Rounds a head's float32 sums to the gradient's own dtype.
  void round(const HeadRows& sums, const HeadRows& head, int64_t length) {
    for (KeyRange block = KeyRange{0, length}.block_at(0); !block.empty();
         block = KeyRange{block.end, length}.block_at(block.end)) {
      sums.read(block, dims_, gradient_, pitch_);
      write_to(head, block, 1);
    }
  }

 private:
  static constexpr int64_t kWordsPerTile = kTileWidth / Format::kDepth;

  const int64_t dims_, weight_pitch_, pitch_;
  float* const rows_;      // [query][dim]
  float* const weights_;   // [key][query]
  float* const gradient_;  // [key][dim]
};

}  // namespace
}  // namespace attnfuse
