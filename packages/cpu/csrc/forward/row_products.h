// Attention's matrix products for decoding, where a KV head has few queries.
//
// Here the lanes hold head dims, so none is padding. Keys and values are read once, in place.
#pragma once

#include "../tiles/keys.h"
#include "../tiles/online_softmax.h"
#include "../tiles/query_tile.h"
#include "../tiles/scores.h"
#include "../tiles/tile_products.h"
#include "../vectors/memory.h"
#include "../vectors/prefetch.h"
#include "group_products.h"
#include "row_stream.h"

namespace attnfuse {
namespace {

template <class Format>
class RowProducts {
 public:
  static constexpr int64_t kKeys = RowStream::kMaxKeys;  // the most at a time

  // Whether this is faster than `TileProducts`. Each score here ends in a sum across the lanes,
  // which counts for less the longer a row is.
  static bool suits(const Call& call) {
    const int64_t queries = call.max_q_len * call.group;
    if (!call.batch_invariant && call.longest_kv <= 2 * kBlockKeys) return queries <= kGroup;
    const bool may_take_more = reads_in_place(call) && !Format::kOnMatrixUnit;
    const int64_t more = may_take_more ? words_of<Format>(call.head_dim) / 8 : 0;
    return queries <= min<int64_t>(2 * kGroup + more, kMaxQueries);
  }
  // One query has nothing to gain from pairs, which round its weights.
  static bool suits_pairs(const Call& call) {
    return reads_in_place(call) && call.max_q_len * call.group > 1;
  }

  RowProducts(const Call& call, int64_t /*tiles*/, Arena& arena)
      : call_(call),
        groups_(groups_for(call, arena)),
        sums_(arena.take<float>(call.max_q_len * call.group * groups_.out_pitch)),
        strips_(arena.take<Strip>(kKeys + 1)),
        k_(call, call.k, call.head_dim, arena),
        v_(call, call.v, call.v_head_dim, arena) {}

  // It prefetches its own rows, so it reports no work for a `Prefetcher` to pace by.
  int64_t work(const QueryTile&, int64_t) const { return 0; }

  // Several groups take fewer, so that their scores stay in L1.
  int64_t max_keys() const {
    const int64_t groups = ceil_div(groups_.queries, kGroup);
    return groups == 1 ? kKeys : max(kKeys / 2 / groups, 2 * kBlockKeys);
  }

  void start(int64_t, const QueryTile& tile, float* /*staging*/) {
    groups_.queries = tile.count;
    const int padded = round_up(tile.count, kGroup);
    for (int lane = 0; lane < padded; ++lane) {
      const char* row = tile.row(call_.q, lane, call_.sequences[tile.batch].q_start);
      Format::read(call_.q, row, call_.head_dim, groups_.q + lane * groups_.q_pitch);
    }
    groups_.match_order_of_keys(k_.dtype(), padded);
    if (call_.k.center) score_center({call_, call_.k, tile.batch, tile.head[0][0] / call_.group});
    Sums{sums_, groups_.out_pitch}.clear(tile.count);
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
    groups_.multiply_keys(k_, order_.slots, call_.scale);
    groups_.for_each_group([&](QueryGroup group) {
      k_.scale(group.scores, order_.slots, group.width, center_scores_[group.first / kGroup]);
      apply_softcap(call_.softcap, group.strips(), strips_of(group), kTileVectors);
    });
  }

  // Whole vectors are moved where they can be. Each spills into lanes that are written later.
  void as_strips(auto change) {
    const auto each_slot = [&](auto move) {
      groups_.for_each_group([&](QueryGroup group) {
        for (int64_t slot = 0; slot < order_.slots; ++slot) {
          move(group.at(slot), floats(strips_ + order_.key_at(slot)) + group.first, group.first);
        }
      });
    };
    each_slot([](const float* dense, float* strip, int first) {
      if (first % kLanes == 0) return store(strip, load<Floats>(dense));
      __builtin_memcpy(strip, dense, kGroup * sizeof(float));
    });
    change();
    each_slot([](float* dense, const float* strip, int) { store(dense, load<Floats>(strip)); });
  }
  Strip* strips() const { return strips_; }

  void absorb(OnlineSoftmax& softmax, const QueryTile&, KeyRange, Strip& decay) {
    fill(decay, 0);
    groups_.for_each_group([&](QueryGroup group) {
      order_.for_each_spare([&](int64_t slot) {
        for (int n = 0; n < group.width; ++n) group.at(slot)[n] = -kInfinity;
      });
      // A whole number of slots is a whole number of vectors.
      for (int64_t n = order_.slots * group.width; n % kTileWidth; n += kLanes) {
        store(group.scores + n, splat(-kInfinity));
      }
      softmax.absorb_dense(group.strips(), strips_of(group), group.first, group.width, decay);
    });
  }

  // Each short run of slots is summed from zero and then added, which keeps a long sum accurate.
  void multiply_values(int64_t, const QueryTile&, KeyRange, const Strip& decay, Prefetcher&) {
    groups_.for_each_group([&](QueryGroup group) {
      v_.scale(group.scores, order_.slots, group.width);
      groups_.pack_weights(group, order_.slots);
    });
    float *const sums = sums_, *const run = groups_.out;
    const int64_t pitch = groups_.out_pitch;
    for (int64_t first = 0; first < order_.slots; first += kBlockKeys) {
      groups_.multiply_values(v_, KeyRange{0, order_.slots}.block_at(first));
      for (int query = 0; query < groups_.queries; ++query) {
        const Floats factor = splat(first == 0 ? decay[query / kLanes][query % kLanes] : 1);
        for (int64_t n = query * pitch; n < (query + 1) * pitch; n += kLanes) {
          store(sums + n, fma(load<Floats>(sums + n), factor, load<Floats>(run + n)));
        }
      }
    }
  }

  // Not yet normalised. Only once a task.
  Sums sums(int64_t) {
    groups_.restore_order_of_values(v_.dtype(), sums_);
    return {sums_, groups_.out_pitch};
  }

 private:
  // A tile that is nearly full wastes too few lanes to lose.
  static constexpr int kMaxQueries = min(24, kTileWidth - kGroup);

  static bool reads_in_place(const Call& call) {
    return RowStream::can_stay(call.k, call.head_dim) &&
           RowStream::can_stay(call.v, call.v_head_dim);
  }

  static GroupProducts<Format> groups_for(const Call& call, Arena& arena) {
    const int64_t groups = ceil_div(call.max_q_len * call.group, kGroup);
    const int64_t q_pitch = round_up(words_of<Format>(call.head_dim), kLanes);
    const int64_t out_pitch = round_up(call.v_head_dim, kLanes);
    return {.q_pitch = q_pitch,
            .out_pitch = out_pitch,
            .q = arena.take<float>(groups * kGroup * q_pitch),
            .scores = arena.take<float>(groups * GroupProducts<Format>::kScoresPitch),
            .out = arena.take<float>(groups * kGroup * out_pitch)};
  }

  int64_t strips_of(QueryGroup group) const {
    return ceil_div(order_.slots * group.width, kTileWidth);
  }

  void score_center(const HeadRows& keys) {
    groups_.for_each_group([&](QueryGroup group) {
      const float* const q = groups_.q + group.first * groups_.q_pitch;
      Floats sums[kLanes] = {};
      for (int64_t dim = 0; dim < call_.head_dim; dim += kLanes) {
        const Floats center = keys.center_at(dim, call_.head_dim);
        for (int n = 0; n < group.width; ++n) {
          sums[n] = fma(load<Floats>(q + n * groups_.q_pitch + dim), center, sums[n]);
        }
      }
      center_scores_[group.first / kGroup] =
          permute(sum_each(sums) * call_.scale, lane_numbers() & (group.width - 1));
    });
  }

  const Call& call_;
  GroupProducts<Format> groups_;
  float* const sums_;    // [query][dim]
  Strip* const strips_;  // [key]
  RowStream k_, v_;
  SlotOrder order_;
  Floats center_scores_[kMaxQueries / kGroup] = {};  // each query's, repeated to fill the lanes
};

}  // namespace
}  // namespace attnfuse
