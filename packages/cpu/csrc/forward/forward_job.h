// What the tasks of one forward pass share, and how the pass is cut into them.
#pragma once

#include "../tiles/mask_summary.h"
#include "../tiles/online_softmax.h"
#include "../tiles/tile_products.h"
#include "../tiles/work.h"
#include "../vectors/memory.h"

namespace attnfuse {
namespace {

// A task copies each block of keys once, so more queries per task amortise that. Queries are read
// in order, so they need not fit in L2, except with sixteen lanes: Intel's L3 can't keep up.
constexpr int64_t kMaxForwardQueries = kLanes == 16 ? 512 : 1024;
// Fewer keys than this are not worth a task and a merge.
constexpr int64_t kMinSplitKeys = 4 * kBlockKeys;

// With fewer tasks than this for each thread, a long one that starts late leaves many threads idle.
constexpr int64_t kFewRounds = 12;

// The keys of a task that has a single tile may be split, so that several threads share them. Each
// split leaves partial results, and those are then merged.
//
// In [B, S, H, D], one head's rows are short pieces of many memory pages. A thread then takes a
// short range of keys for one head after another, while those pages are still in its caches. So it
// makes several visits to each head's split.
struct ForwardJob {
  ForwardJob(const Call& call, const Pool& pool, Shared<bool>& wrote_nan, bool zeroes_hidden_values)
      : call(call),
        wrote_nan(wrote_nan),
        zeroes_hidden_values(zeroes_hidden_values),
        summary(call, pool),
        work(call, pool, kMaxForwardQueries),
        interleaved_heads(should_interleave() ? call.kv_heads : 1),
        splits(count_splits(pool)),
        visits(interleaved_heads > 1 ? ceil_div(usual_keys() / kMinSplitKeys, splits) : 1),
        is_split(splits * visits > 1),
        goes_by_rank(!is_split && call.right < kUnbounded && work.has_shared_keys &&
                     work.tasks() < kFewRounds * pool.threads),
        pitch(round_up(call.v_head_dim, kLanes)),
        partial_queries(min<int64_t>(call.max_q_len * call.group, kTileWidth)),
        partial_softmax(is_split ? work.tasks() * splits : 0),
        partial_sums(is_split ? work.tasks() * splits * partial_queries * pitch + 1 : 0) {}

  struct Part {
    int64_t task, split, visit;
  };
  int64_t parts() const { return work.tasks() * splits * visits; }
  // The parts in the order that they run in.
  Part part(int64_t index) const {
    if (!is_split) return {index, 0, 0};
    const int64_t round = index / interleaved_heads, split = round / visits;
    const int64_t task = split / splits * interleaved_heads + index % interleaved_heads;
    return {task, split % splits, round % visits};
  }
  // All the visits to a split must be one thread's.
  Batches batches(const Pool& pool) const {
    if (visits > 1) return {pool, parts(), 1, visits * interleaved_heads};
    return goes_by_rank ? Batches(pool, parts(), 1) : work.batches(parts(), pool);
  }
  Work::Place place_of(int64_t task) const {
    return goes_by_rank ? work.rank_by_rank(task) : work.head_by_head(task);
  }

  KeyRange keys_of(Part part, KeyRange all) const {
    if (!is_split) return all;
    const int64_t first = all.begin / kBlockKeys, blocks = ceil_div(all.end, kBlockKeys) - first;
    const auto boundary = [&](int64_t n) {
      return (first + blocks * n / (splits * visits)) * kBlockKeys;
    };
    const int64_t n = part.split * visits + part.visit;
    return all & KeyRange{boundary(n), boundary(n + 1)};
  }

  bool skips(const TaskTiles& share) const {
    if (share.tiles == 0) return true;
    return zeroes_hidden_values && !__atomic_load_n(&wrote_nan[share.batch], __ATOMIC_RELAXED);
  }

  OnlineSoftmax& softmax_of(Part part) const {
    return partial_softmax[part.task * splits + part.split];
  }
  Sums sums_of(Part part) const {
    return {&partial_sums[(part.task * splits + part.split) * partial_queries * pitch], pitch};
  }

  const Call& call;
  Shared<bool>& wrote_nan;  // for each sequence
  // A second pass does this, for the sequences in which the first wrote NaN.
  const bool zeroes_hidden_values;
  const MaskSummary summary;
  const Work work;
  const int64_t interleaved_heads, splits, visits;
  const bool is_split;
  // Whether the longest causal tasks of all heads start first, at some cost in cache hits.
  const bool goes_by_rank;
  const int64_t pitch, partial_queries;
  const Shared<OnlineSoftmax> partial_softmax;
  const Shared<float> partial_sums;

 private:
  bool should_interleave() const {
    return !call.batch_invariant && call.kv_heads > 1 && call.k.strides[1] < call.k.strides[2] &&
           call.max_q_len * call.group <= kTileWidth && usual_keys() >= 2 * kMinSplitKeys;
  }

  int64_t usual_keys() const {
    int64_t total = 0;
    for (int64_t b = 0; b < call.batch; ++b) total += call.sequences[b].kv_len;
    return min(total / call.batch, call.left);
  }

  int64_t count_splits(const Pool& pool) const {
    if (call.batch_invariant || work.tiles_per_task > 1) return 1;
    const int64_t keys = interleaved_heads > 1 ? usual_keys() : call.longest_kv;
    return min(Work::cuts(work.tasks() / interleaved_heads, 1, pool),
               max<int64_t>(keys / kMinSplitKeys, 1));
  }
};

}  // namespace
}  // namespace attnfuse
