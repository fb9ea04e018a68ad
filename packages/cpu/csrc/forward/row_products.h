// Attention's matrix products for decoding, where a KV head has too few queries to fill the lanes.
//
// Here the lanes hold head dims. Keys and values are read once, in place, so memory sets the pace.
#pragma once

#include "../tiles/keys.h"
#include "../tiles/online_softmax.h"
#include "../tiles/query_tile.h"
#include "../tiles/scores.h"
#include "../tiles/tile_products.h"
#include "../vectors/memory.h"
#include "../vectors/prefetch.h"
#include "row_stream.h"

namespace attnfuse {
namespace {

class RowProducts {
 public:
  static constexpr int64_t kKeys = RowStream::kMaxKeys;  // at a time

  // Beyond a few queries, or on a short sequence, `TileProducts` is faster.
  static bool suits(const Call& call) {
    const int64_t most = call.batch_invariant || call.longest_kv > 2 * kBlockKeys ? 8 : 4;
    return call.max_q_len * call.group <= min<int64_t>(most, kLanes);
  }

  // It prefetches its own rows, so it reports no work for a `Prefetcher` to pace by.
  int64_t work(const QueryTile&, int64_t) const { return 0; }

  RowProducts(const Call& call, int64_t /*tiles*/, Arena& arena)
      : call_(call),
        q_pitch_(round_up(call.head_dim, kLanes)),
        out_pitch_(round_up(call.v_head_dim, kLanes)),
        q_(arena.take<float>(kLanes * q_pitch_)),
        out_(arena.take<float>(kLanes * out_pitch_)),
        block_out_(arena.take<float>(kLanes * out_pitch_)),
        dense_(arena.take<Strip>(kKeys / kTileVectors + 1)),
        strips_(arena.take<Strip>(kKeys)),
        k_(call, call.k, call.head_dim, arena),
        v_(call, call.v, call.v_head_dim, arena) {}

  void start(int64_t, const QueryTile& tile, float* /*staging*/) {
    queries_ = tile.count;
    for (width_ = 1; width_ < queries_;) width_ *= 2;
    for (int lane = 0; lane < round_up(queries_, kGroup); ++lane) {
      const char* row = tile.row(call_.q, lane, call_.sequences[tile.batch].q_start);
      read_row(call_.q, row, call_.head_dim, q_ + lane * q_pitch_);
      if (k_.dtype() == DType::kBFloat16) reorder<EvensThenOdds>(q_ + lane * q_pitch_, q_pitch_);
    }
    if (call_.k.center) score_center({call_, call_.k, tile.batch, tile.head[0][0] / call_.group});
    __builtin_memset(out_, 0, queries_ * out_pitch_ * sizeof(float));
  }

  void load_block(Block block, Block next) {
    const HeadRows keys = {call_, call_.k, block.batch, block.kv_head},
                   values = {call_, call_.v, block.batch, block.kv_head};
    order_ = SlotOrder(block.keys.size(), row_streams(call_));
    k_.locate(keys, block.keys, order_);
    v_.locate(values, block.keys, order_);
    k_.set_next_rows(values, block.keys);
    v_.set_next_rows({call_, call_.k, next.batch, next.kv_head}, next.keys);
  }

  // With one tile to a task, the keys are always the whole block.
  void multiply_keys(int64_t, const QueryTile&, KeyRange, Prefetcher&) {
    for (KeyRange slots = first_slots(); !slots.empty(); slots = slots_after(slots)) {
      for_each_group(
          k_, [&]<class Type, int kQueries>(int first) { dot<Type, kQueries>(slots, first); });
    }
    k_.scale(floats(dense_), order_.slots, width_, center_scores_);
    apply_softcap(call_.softcap, dense_, dense_strips(), kTileVectors);
  }

  // Whole vectors are moved, so each write to `dense_` spills into slots that are written later.
  void as_strips(auto change) {
    for (int64_t slot = 0; slot < order_.slots; ++slot) {
      strips_[order_.key_at(slot)][0] = load<Floats>(scores_at(slot));
    }
    change();
    for (int64_t slot = 0; slot < order_.slots; ++slot) {
      store(scores_at(slot), strips_[order_.key_at(slot)][0]);
    }
  }
  Strip* strips() const { return strips_; }

  void absorb(OnlineSoftmax& softmax, const QueryTile&, KeyRange, Strip& decay) {
    const auto hide = [&](int64_t slot) {
      for (int n = 0; n < width_; ++n) scores_at(slot)[n] = -kInfinity;
    };
    order_.for_each_spare(hide);
    // A whole number of slots is a whole number of vectors.
    for (int64_t n = order_.slots * width_; n % kTileWidth; n += kLanes) {
      store(floats(dense_) + n, splat(-kInfinity));
    }
    softmax.absorb_dense(dense_, dense_strips(), width_, decay);
  }

  void multiply_values(int64_t, const QueryTile&, KeyRange, const Strip& decay, Prefetcher&) {
    v_.scale(floats(dense_), order_.slots, width_);
    for (KeyRange slots = first_slots(); !slots.empty(); slots = slots_after(slots)) {
      __builtin_memset(block_out_, 0, round_up(queries_, kGroup) * out_pitch_ * sizeof(float));
      for_each_group(
          v_, [&]<class Type, int kQueries>(int first) { weigh<Type, kQueries>(slots, first); });
      for (int query = 0; query < queries_; ++query) {
        const Floats factor = splat(slots.begin == 0 ? decay[0][query] : 1);
        for (int64_t n = query * out_pitch_; n < (query + 1) * out_pitch_; n += kLanes) {
          store(out_ + n, fma(load<Floats>(out_ + n), factor, load<Floats>(block_out_ + n)));
        }
      }
    }
  }

  // Not yet normalised. Only once a task.
  Sums sums(int64_t) {
    if (v_.dtype() == DType::kBFloat16) reorder<Interleaved>(out_, queries_ * out_pitch_);
    return {out_, out_pitch_};
  }

 private:
  static constexpr int kGroup = 4;  // queries that share each vector of keys or values loaded

  // Half of a pair of vectors, in the order that `vector_at` gives bfloat16 in, and back again.
  template <int kHalf>
  struct EvensThenOdds {
    static constexpr int lane(int n) { return 2 * n + kHalf; }
  };
  template <int kHalf>
  struct Interleaved {
    static constexpr int lane(int n) { return (kHalf * kLanes + n) / 2 + n % 2 * kLanes; }
  };

  template <template <int> class Pick>
  static void reorder(float* values, int64_t count) {
    for (float* pair = values; pair < values + count; pair += 2 * kLanes) {
      const Floats a = load<Floats>(pair), b = load<Floats>(pair + kLanes);
      store(pair, shuffle<Pick<0>>(a, b));
      store(pair + kLanes, shuffle<Pick<1>>(a, b));
    }
  }

  void score_center(const HeadRows& keys) {
    Floats sums[kLanes] = {};
    for (int64_t dim = 0; dim < call_.head_dim; dim += kLanes) {
      const Floats center = keys.center_at(dim, call_.head_dim);
      for (int query = 0; query < queries_; ++query) {
        sums[query] = fma(load<Floats>(q_ + query * q_pitch_ + dim), center, sums[query]);
      }
    }
    center_scores_ = permute(sum_each(sums) * call_.scale, lane_numbers() & (width_ - 1));
  }

  // Slots go a short run at a time: it stays in cache for each group, and its sum stays accurate.
  KeyRange first_slots() const { return slots_after({0, 0}); }
  KeyRange slots_after(KeyRange run) const {
    return KeyRange{run.end, order_.slots}.block_at(run.end);
  }

  float* scores_at(int64_t slot) const { return floats(dense_) + slot * width_; }
  int64_t dense_strips() const { return ceil_div(order_.slots * width_, kTileWidth); }

  template <class Kernel>
  void for_each_group(const RowStream& rows, Kernel run) const {
    const auto with_type = [&]<class Type>() {
      for (int first = 0; first < queries_; first += kGroup) {
        if (queries_ - first == 1) return run.template operator()<Type, 1>(first);
        if (queries_ - first == 2) return run.template operator()<Type, 2>(first);
        run.template operator()<Type, kGroup>(first);
      }
    };
    if (rows.dtype() == DType::kBFloat16) return with_type.template operator()<BFloat16>();
    if (rows.dtype() == DType::kFloat16) return with_type.template operator()<Float16>();
    if (rows.dtype() == DType::kInt8) return with_type.template operator()<Int8>();
    if (rows.dtype() == DType::kFloat8) return with_type.template operator()<Float8>();
    with_type.template operator()<Float32>();
  }

  template <class Type>
  static constexpr int64_t kSize = sizeof(typename Type::Stored) / kLanes;

  // How many vectors one load gives.
  template <class Type>
  static constexpr int kPerLoad = __is_same(Type, BFloat16) ? 2 : 1;

  // The vth vector from `first`. A load of bfloat16 is split into its even and its odd dims, which
  // takes one instruction each.
  template <class Type>
  static ATTNFUSE_INLINE Floats vector_at(const char* first, int v) {
    using Stored = typename Type::Stored;
    if constexpr (kPerLoad<Type> == 1)
      return Type::decode(load<Stored>(first + v * sizeof(Stored)));
    const Words pairs = load<Words>(first + v / 2 * sizeof(Words));
    return (Floats)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void dot(KeyRange slots, int first) const {
    constexpr int kRows = kLanes / kQueries;  // so that one `sum_each` finishes them all
    const int64_t pitch = q_pitch_, width = width_;
    const float *const q = q_ + first * pitch, scale = call_.scale;
    float* scores = scores_at(slots.begin) + first;
    RowCursor run = k_.at(slots.begin);
    for (int64_t left = slots.size(); left; left -= kRows) {
      Floats sums[kLanes] = {};
      for (int64_t dim = 0; dim < pitch; dim += kPerLoad<Type> * kLanes) {
        const int64_t offset = dim * kSize<Type>;
        if (kPerLoad<Type> * kLanes * kSize<Type> == kCacheLine || offset % kCacheLine == 0) {
          run.prefetch_ahead<kRows, kCacheLine>(0, kRows, offset);
        }
        ATTNFUSE_UNROLL for (int v = 0; v < kPerLoad<Type>; ++v) {
          ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
            const Floats query = in_register(load<Floats>(q + r * pitch + dim + v * kLanes));
            ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
              Floats& sum = sums[n * kQueries + r];
              sum = fma(vector_at<Type>(run.rows[n] + offset, v), query, sum);
            }
          }
        }
      }
      const Floats dots = sum_each(sums) * scale;
      if (width == kQueries) {
        store(scores, dots);
      } else {
        ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
          __builtin_memcpy(scores + n * width, reinterpret_cast<const float*>(&dots) + n * kQueries,
                           kQueries * sizeof(float));
        }
      }
      run.rows += kRows, scores += kRows * width;
    }
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void weigh(KeyRange slots, int first) const {
    constexpr int kWidth = kQueries == kGroup ? kTileVectors : 4;
    // Rows to add between a load and a store of the sums. More rows save those, but with narrow
    // vectors that pays only where arithmetic, not memory, is the limit: for a whole group of
    // queries on 16-bit values.
    constexpr int kRun = kLanes == 16 || (kQueries == kGroup && kSize<Type> <= 2) ? 8 : 4;
    const int64_t pitch = out_pitch_, width = width_;
    float* const out = block_out_ + first * pitch;
    const float* weights = scores_at(slots.begin) + first;
    RowCursor run = v_.at(slots.begin);

    const auto add_run = [&]<int kVectors>(int64_t dim) __attribute__((always_inline)) {
      const auto each_sum = [&](auto use) __attribute__((always_inline)) {
        ATTNFUSE_UNROLL for (int n = 0; n < kQueries * kVectors; ++n) {
          use(n / kVectors, n % kVectors);
        }
      };
      const int64_t offset = dim * kSize<Type>;
      float* const to = out + dim;
      Floats sums[kQueries][kVectors];
      each_sum([&](int r, int v) { sums[r][v] = load<Floats>(to + r * pitch + v * kLanes); });
      _Pragma("GCC unroll 1") for (int n = 0; n < kRun; ++n) {
        run.prefetch_ahead<kRun, kVectors * kLanes * kSize<Type>>(n, 1, offset);
        const char* const piece = in_register(run.rows[n] + offset);
        each_sum([&](int r, int v) {
          sums[r][v] = fma(splat(weights[n * width + r]), vector_at<Type>(piece, v), sums[r][v]);
        });
      }
      each_sum([&](int r, int v) { store(to + r * pitch + v * kLanes, sums[r][v]); });
    };
    for (int64_t left = slots.size(); left; left -= kRun) {
      int64_t dim = 0;
      for (; dim + kWidth * kLanes <= pitch; dim += kWidth * kLanes) {
        add_run.template operator()<kWidth>(dim);
      }
      for (; dim < pitch; dim += kPerLoad<Type> * kLanes) {
        add_run.template operator()<kPerLoad<Type>>(dim);
      }
      run.rows += kRun, weights += kRun * width;
    }
  }

  const Call& call_;
  const int64_t q_pitch_, out_pitch_;
  float *const q_, *const out_, *const block_out_;  // [query][dim]
  Strip* const dense_;   // The scores as [slot][width], so that softmax fills its lanes.
  Strip* const strips_;  // [key]
  RowStream k_, v_;
  int queries_ = 0, width_ = 0;
  SlotOrder order_;
  Floats center_scores_ = {};  // each query's, repeated to fill the lanes
};

}  // namespace
}  // namespace attnfuse
