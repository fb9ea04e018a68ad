// Attention's matrix products for decoding, where a KV head has too few queries to fill the lanes.
//
// Here the lanes hold head dims. Keys and values are read once, in place, so memory sets the pace:
// each product prefetches, row for row, what the next one will read.
#pragma once

#include "keys.h"
#include "memory.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

class RowProducts {
 public:
  static bool suits(const Call& call) {
    return call.max_q_len * call.q_heads <= kMaxQueries * call.kv_heads;
  }

  RowProducts(const Call& call, int64_t /*tiles*/, Arena& arena)
      : call_(call),
        q_pitch_(round_up(call.head_dim, kLanes)),
        out_pitch_(round_up(call.v_head_dim, kLanes)),
        q_(arena.take<float>(kMaxQueries * q_pitch_)),
        out_(arena.take<float>(kMaxQueries * out_pitch_)),
        transposed_(arena.take<Strip>(out_pitch_)),
        k_(call.k, call.head_dim, arena),
        v_(call.v, call.v_head_dim, arena),
        next_k_(arena.take<const char*>(kBlockKeys)) {}

  void start(int64_t, const QueryTile& tile, float*) {
    queries_ = tile.count;
    for (int lane = 0; lane < round_up(queries_, kGroup); ++lane) {
      const char* row = tile.row(call_.q, lane, call_.sequences[tile.batch].q_start);
      read_row(call_.q, row, call_.head_dim, q_ + lane * q_pitch_);
    }
    __builtin_memset(out_, 0, kMaxQueries * out_pitch_ * sizeof(float));
  }

  void load_block(int64_t batch, int64_t kv_head, KeyRange block, KeyRange next) {
    const HeadRows keys = {call_, call_.k, batch, kv_head};
    k_.locate(keys, block);
    v_.locate({call_, call_.v, batch, kv_head}, block);
    for (int64_t n = 0; n < block.size(); ++n) next_k_[n] = k_.rows[n];
    keys.for_each(next, [&](int64_t n, const char* row) { next_k_[n] = row; });
  }

  // With one tile to a task, `keys` is always the whole block.
  void multiply_keys(int64_t, KeyRange keys, Strip* scores) {
    __builtin_memset(scores, 0, keys.size() * sizeof(Strip));
    for_each_group(k_, [&]<class Type, int kQueries>(int first) {
      dot<Type, kQueries>(first, keys.size(), scores);
    });
  }

  void multiply_values(int64_t, KeyRange keys, Strip* weights, const Strip& decay) {
    for_each_group(v_, [&]<class Type, int kQueries>(int first) {
      // As many sums as there are in `dot`.
      constexpr int kVectors = kQueries == 4 ? kTileVectors : 4;
      int64_t dim = 0;
      for (; dim + kVectors * kLanes <= out_pitch_; dim += kVectors * kLanes) {
        add_weighted<Type, kQueries, kVectors>(first, dim, keys.size(), weights, decay);
      }
      for (; dim < out_pitch_; dim += kLanes) {
        add_weighted<Type, kQueries, 1>(first, dim, keys.size(), weights, decay);
      }
    });
  }

  // [dim], not yet normalised.
  Strip* sums(int64_t) {
    __builtin_memset(transposed_, 0, out_pitch_ * sizeof(Strip));
    for (int lane = 0; lane < queries_; ++lane) {
      for (int64_t dim = 0; dim < out_pitch_; ++dim) {
        floats(transposed_ + dim)[lane] = out_[lane * out_pitch_ + dim];
      }
    }
    return transposed_;
  }

 private:
  static constexpr int kMaxQueries = min(16, kTileWidth / 2);
  static constexpr int kGroup = 4;  // queries that share each vector of keys or values loaded

  // A block of keys or values, as pointers to rows of whole vectors.
  struct Block {
    Block(const View& view, int64_t dims, Arena& arena)
        : dims(dims),
          in_place(dims % kLanes == 0 &&
                   view.strides[3] == (view.dtype == DType::kFloat32 ? 4 : 2)),
          dtype(in_place ? view.dtype : DType::kFloat32),
          bytes(in_place ? dims * view.strides[3] : 0),
          rows(arena.take<const char*>(kBlockKeys)),
          copy(arena.take<float>(in_place ? 0 : kBlockKeys * padded_pitch(dims))) {}

    void locate(const HeadRows& head, KeyRange keys) {
      const int64_t pitch = padded_pitch(dims);
      if (!in_place) head.read(keys, dims, copy, pitch);
      head.for_each(keys, [&](int64_t n, const char* row) {
        rows[n] = in_place ? row : reinterpret_cast<const char*>(copy + n * pitch);
      });
      for (int64_t n = keys.size(); n % kLanes; ++n) rows[n] = rows[0];
    }

    const int64_t dims;
    const bool in_place;
    const DType dtype;
    const int64_t bytes;  // of a row that is worth prefetching
    const char** const rows;
    float* const copy;
  };

  template <class Run>
  void for_each_group(const Block& block, Run run) const {
    const auto with_type = [&]<class Type>() {
      for (int first = 0; first < queries_; first += kGroup) {
        if (queries_ - first == 1) return run.template operator()<Type, 1>(first);
        if (queries_ - first == 2) return run.template operator()<Type, 2>(first);
        run.template operator()<Type, kGroup>(first);
      }
    };
    if (block.dtype == DType::kBFloat16) return with_type.template operator()<BFloat16>();
    if (block.dtype == DType::kFloat16) return with_type.template operator()<Float16>();
    with_type.template operator()<Float32>();
  }

  template <class Type>
  static ATTNFUSE_INLINE Floats vector_at(const char* row, int64_t dim) {
    using Stored = typename Type::Stored;
    return Type::decode(load<Stored>(row + dim * int64_t{sizeof(Stored) / kLanes}));
  }

  // Walks through a block's rows in order, one cache line a step.
  struct Prefetcher {
    const char* const* rows;
    const char* const* end;
    int64_t bytes, offset = 0;

    ATTNFUSE_INLINE void step() {
      if (rows == end) return;
      __builtin_prefetch(*rows + offset, 0, 2);
      if ((offset += kCacheLine) >= bytes) offset = 0, ++rows;
    }
  };

  template <class Type, int kQueries>
  __attribute__((noinline)) void dot(int first, int64_t keys, Strip* scores) const {
    constexpr int kKeys = kLanes / kQueries;  // so that one `sum_each` finishes them all
    const float* q = q_ + first * q_pitch_;
    for (int64_t key = 0; key < keys; key += kKeys) {
      for (int n = 0; n < kKeys && first == 0; ++n) {
        for (int64_t byte = 0; byte < v_.bytes; byte += kCacheLine) {
          __builtin_prefetch(v_.rows[key + n] + byte, 0, 2);
        }
      }
      const char* rows[kKeys];
      ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) rows[n] = k_.rows[key + n];
      Floats sums[kLanes] = {};
      for (int64_t dim = 0; dim < q_pitch_; dim += kLanes) {
        ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) {
          const Floats k = vector_at<Type>(rows[n], dim);
          ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
            Floats& sum = sums[n * kQueries + r];
            sum = fma(k, load<Floats>(q + r * q_pitch_ + dim), sum);
          }
        }
      }
      const Floats dots = sum_each(sums) * call_.scale;
      ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) {
        __builtin_memcpy(floats(scores + key + n) + first,
                         reinterpret_cast<const float*>(&dots) + n * kQueries,
                         kQueries * sizeof(float));
      }
    }
  }

  template <class Type, int kQueries, int kVectors>
  __attribute__((noinline)) void add_weighted(int first, int64_t dim, int64_t keys, Strip* weights,
                                              const Strip& decay) {
    // This pass covers some of the dims. It prefetches as large a share of the next keys.
    const int64_t from = keys * dim / out_pitch_,
                  to = keys * (dim + kVectors * kLanes) / out_pitch_;
    Prefetcher ahead = {next_k_ + from, next_k_ + (first == 0 && k_.bytes ? to : from), k_.bytes};
    constexpr int kSteps = ceil_div(kVectors * sizeof(typename Type::Stored), kCacheLine);

    Floats sums[kQueries][kVectors] = {};
    for (int64_t key = 0; key < keys; ++key) {
      ATTNFUSE_UNROLL for (int n = 0; n < kSteps; ++n) ahead.step();
      Floats values[kVectors];
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = vector_at<Type>(v_.rows[key], dim + v * kLanes);
      }
      ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
        const Floats weight = splat(floats(weights + key)[first + r]);
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = fma(weight, values[v], sums[r][v]);
        }
      }
    }
    ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
      const Floats factor = splat(reinterpret_cast<const float*>(decay)[first + r]);
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* out = out_ + (first + r) * out_pitch_ + dim + v * kLanes;
        store(out, fma(load<Floats>(out), factor, sums[r][v]));
      }
    }
  }

  const Call& call_;
  const int64_t q_pitch_, out_pitch_;
  float* const q_;    // [query][dim]
  float* const out_;  // [query][dim]
  Strip* const transposed_;
  Block k_, v_;
  const char** const next_k_;
  int queries_ = 0;
};

}  // namespace
}  // namespace attnfuse
