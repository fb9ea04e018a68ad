// Decides whether a block of negligible keys (mask_summary.h) can be skipped: only if each of its
// weights would be exactly 0.
#pragma once

#include "keys.h"
#include "mask_summary.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "work.h"

namespace attnfuse {
namespace {

class NegligibleBlocks {
 public:
  // `staging` has room for a row of q.
  NegligibleBlocks(const Call& call, const MaskSummary& summary, const QueryTile* tiles,
                   float* staging)
      : call_(call), summary_(summary), tiles_(tiles), staging_(staging) {}

  void start(const TaskTiles& share) { share_ = share, largest_q_ = -1, block_ = {}; }

  // Whether some query of a tile might give weight to `keys`, which lie in `block`.
  bool are_needed(int64_t t, KeyRange keys, KeyRange block, const OnlineSoftmax& softmax) {
    const MaskSummary::Ceilings bias = summary_.ceilings(tiles_[t], keys);
    if (bias.lowest <= kAbsorbingBias) return !softmax.is_above(kFarAboveAbsorbed, tiles_[t]);
    // The last factor leaves room for the rounding of the sum.
    const float threshold = bias.sum * 0.999f + kUnderflowGap;
    if (has_no_bound() || !softmax.is_above(threshold, tiles_[t])) return true;
    return !softmax.is_above(threshold + 1.001f * largest_score(block), tiles_[t]);
  }

 private:
  // A bias this low, such as finfo.min, absorbs any score and any other bias in rounding.
  static constexpr float kAbsorbingBias = -1e30f, kFarAboveAbsorbed = -1e20f;
  // This far below a query's peak, exp gives 0 in float32.
  static constexpr float kUnderflowGap = 110;

  bool has_no_bound() const { return call_.alibi.data || call_.score_mod.main || call_.k.scales; }

  // |q . k| is at most the sum of q's magnitudes times the largest of k's. NaN carries through.
  float largest_score(KeyRange block) {
    if (call_.softcap > 0) return call_.softcap;
    if (largest_q_ < 0) largest_q_ = largest_sum_of_a_query();
    if (block.begin != block_.begin || block.end != block_.end) {
      block_ = block, largest_k_ = largest_element_of_keys(block);
    }
    return __builtin_fabsf(call_.scale) * largest_q_ * largest_k_;
  }

  // As integers, magnitudes keep their order, and NaN is the largest.
  float largest_element_of_keys(KeyRange block) const {
    Ints largest = {};
    HeadRows{call_, call_.k, share_.batch, share_.kv_head}.for_each(block, [&](int64_t, char* row) {
      for_each_vector(call_.k, row, [&](Floats x) { largest = max(largest, (Ints)abs(x)); });
    });
    int32_t bits = 0;
    for (int n = 0; n < kLanes; ++n) bits = max(bits, largest[n]);
    return load<float>(&bits);
  }

  float largest_sum_of_a_query() const {
    int32_t bits = 0;
    for (const QueryTile* tile = tiles_; tile < tiles_ + share_.tiles; ++tile) {
      for (int lane = 0; lane < tile->count; ++lane) {
        Floats sums = {};
        const char* row = tile->row(call_.q, lane, call_.sequences[share_.batch].q_start);
        for_each_vector(call_.q, row, [&](Floats x) { sums += abs(x); });
        float sum = 0;
        for (int n = 0; n < kLanes; ++n) sum += sums[n];
        bits = max(bits, load<int32_t>(&sum) & 0x7fffffff);
      }
    }
    return load<float>(&bits);
  }

  void for_each_vector(const View& view, const char* row, auto use) const {
    read_row(view, row, call_.head_dim, staging_);
    for (int64_t dim = 0; dim < call_.head_dim; dim += kLanes) use(load<Floats>(staging_ + dim));
  }

  const Call& call_;
  const MaskSummary& summary_;
  const QueryTile* const tiles_;
  float* const staging_;
  TaskTiles share_ = {};
  KeyRange block_ = {};  // the one that `largest_k_` is of
  float largest_q_ = -1, largest_k_ = 0;
};

}  // namespace
}  // namespace attnfuse
