// The forward pass. A task takes a few tiles of queries through their keys, block by block.
// `Products` does the two matrix products, in whichever way suits the number of queries.
#pragma once

#include "dropout.h"
#include "memory.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "scores.h"
#include "survey.h"
#include "work.h"

namespace attnfuse {
namespace {

// A task copies each block of keys once, so more queries to a task make that cheaper. They need not
// fit in L2, as they are read in order, except with sixteen lanes: Intel's L3 can't keep up there.
constexpr int64_t kMaxForwardQueries = kLanes == 16 ? 512 : 1024;
// Fewer keys than this are not worth a task and a merge.
constexpr int64_t kMinSplitKeys = 4 * kBlockKeys;

// When there are too few tiles to occupy the threads, each tile's keys are split among tasks too.
struct ForwardJob {
  ForwardJob(const Call& call, const Pool& pool)
      : call(call),
        survey(call, pool),
        work(call, pool, kMaxForwardQueries),
        splits(work.tiles_per_task > 1 ? 1
                                       : min(Work::cuts(work.tasks(), 1, pool),
                                             max<int64_t>(call.longest_kv / kMinSplitKeys, 1))),
        strips(round_up(call.v_head_dim, kLanes)),
        partial_softmax(splits > 1 ? work.tasks() * splits : 0),
        partial_sums(splits > 1 ? work.tasks() * splits * strips : 0) {}

  const Call& call;
  const Survey survey;
  const Work work;
  const int64_t splits, strips;
  const Shared<OnlineSoftmax> partial_softmax;  // [task][split]
  const Shared<Strip> partial_sums;             // [task][split][dim]
};

inline void write_outputs(const Call& call, const QueryTile& tile, const OnlineSoftmax& softmax,
                          Strip* sums, float* staging) {
  const int64_t start = call.sequences[tile.batch].q_start;
  const float boost = 1 / (1 - call.dropout);
  for (int v = 0; v < kTileVectors; ++v) {
    const Floats inverse = softmax.inverse_total(v);
    for (int64_t dim = 0; dim < call.v_head_dim; ++dim) sums[dim][v] *= inverse;
  }
  tile.write_transposed(sums, boost, call.v_head_dim, staging, call.out, start);
  softmax.write_lse(tile, call.lse, start);
}

template <class Products>
class ForwardTask {
 public:
  ForwardTask(const ForwardJob& job, Arena& arena)
      : job_(job),
        call_(job.call),
        products_(call_, job.work.tiles_per_task, arena),
        tiles_(arena.take<QueryTile>(job.work.tiles_per_task)),
        softmax_(arena.take<OnlineSoftmax>(job.work.tiles_per_task)),
        staging_(arena.take<float>(staging_size(call_, Products::kKeys))) {}

  void run(int64_t index) {
    const int64_t split = index % job_.splits;
    const Share share = job_.work.assign(job_.work.head_by_head(index / job_.splits), tiles_);
    if (share.tiles == 0) return;
    for (int64_t t = 0; t < share.tiles; ++t) {
      products_.start(t, tiles_[t], staging_);
      softmax_[t].start(tiles_[t], split == 0 ? call_.sinks : View{});
    }

    // Faint keys (survey.h) go last: by then it is known whether any query needs them.
    const KeyRange keys = part_of(share.keys, split);
    if (attend(share, keys, Visibility::kVisible)) attend(share, keys, Visibility::kFaint);

    if (job_.splits > 1) {
      job_.partial_softmax[index] = softmax_[0];
      const size_t bytes = job_.strips * sizeof(Strip);
      if (bytes) __builtin_memcpy(job_.partial_sums[index * job_.strips], products_.sums(0), bytes);
      return;
    }
    for (int64_t t = 0; t < share.tiles; ++t) {
      write_outputs(call_, tiles_[t], softmax_[t], products_.sums(t), staging_);
    }
  }

  // Joins the splits of one tile, in order, so that the result does not depend on timing.
  void merge(int64_t task) {
    if (job_.work.assign(job_.work.head_by_head(task), tiles_).tiles == 0) return;
    const int64_t first = task * job_.splits;
    OnlineSoftmax& softmax = job_.partial_softmax[first];
    Strip* sums = job_.strips ? &job_.partial_sums[first * job_.strips] : nullptr;
    for (int64_t split = 1; split < job_.splits; ++split) {
      Strip decay, weight;
      softmax.merge(job_.partial_softmax[first + split], decay, weight);
      for (int64_t dim = 0; dim < job_.strips; ++dim) {
        for (int v = 0; v < kTileVectors; ++v) {
          sums[dim][v] = sums[dim][v] * decay[v] + sums[split * job_.strips + dim][v] * weight[v];
        }
      }
    }
    write_outputs(call_, tiles_[0], softmax, sums, staging_);
  }

 private:
  KeyRange part_of(KeyRange keys, int64_t split) const {
    const int64_t first = keys.begin / kBlockKeys, blocks = ceil_div(keys.end, kBlockKeys) - first;
    const auto boundary = [&](int64_t n) {
      return (first + blocks * n / job_.splits) * kBlockKeys;
    };
    return keys & KeyRange{boundary(split), boundary(split + 1)};
  }

  // The block that holds `key`, and as many visible ones after it as the products take at a time.
  KeyRange blocks_at(KeyRange keys, int64_t key) const {
    const auto is_visible = [&](KeyRange block) {
      return job_.survey.visibility(tiles_[0], block) == Visibility::kVisible;
    };
    KeyRange run = keys.block_at(key);
    if (Products::kKeys == kBlockKeys || !is_visible(run)) return run;
    while (run.end < keys.end && run.size() + kBlockKeys <= Products::kKeys &&
           is_visible(keys.block_at(run.end))) {
      run.end = keys.block_at(run.end).end;
    }
    return run;
  }

  // Goes through the blocks of one visibility, and returns whether it passed any faint one by.
  bool attend(const Share& share, KeyRange keys, Visibility wanted) {
    bool found_faint = false;
    for (KeyRange block = blocks_at(keys, keys.begin); !block.empty();) {
      const KeyRange next = blocks_at(keys, round_up(block.end, kBlockKeys));
      bool loaded = false;
      for (int64_t t = 0; t < share.tiles; ++t) {
        const KeyRange seen = tiles_[t].keys_in(block);
        const Visibility visibility = job_.survey.visibility(tiles_[t], seen);
        found_faint |= visibility == Visibility::kFaint;
        if (visibility != wanted) continue;
        if (wanted == Visibility::kFaint && !softmax_[t].needs_faint_keys(tiles_[t])) continue;
        if (!loaded) products_.load_block(share.batch, share.kv_head, block, next);
        loaded = true;
        attend_to_block(t, seen);
      }
      block = next;
    }
    return found_faint;
  }

  void attend_to_block(int64_t t, KeyRange keys) {
    const ScoreBlock scores = {call_, job_.survey, tiles_[t], keys, products_.strips(), staging_};
    ahead_.clear();
    scores.ask_for_terms(ahead_);
    products_.multiply_keys(t, keys, ahead_);
    if (scores.is_biased_or_hidden()) products_.as_strips([&] { scores.add_biases_and_hide(); });
    Strip decay;
    products_.absorb(softmax_[t], keys, decay);
    if (call_.dropout > 0) products_.as_strips([&] { drop(call_, tiles_[t], keys, scores.data); });
    products_.multiply_values(t, keys, decay, ahead_);
  }

  const ForwardJob& job_;
  const Call& call_;
  Products products_;
  QueryTile* const tiles_;
  OnlineSoftmax* const softmax_;
  float* const staging_;
  Prefetcher ahead_;
};

template <class Products>
void forward(const Call& call, const Pool& pool) {
  using Task = ForwardTask<Products>;
  if (Work::is_empty(call)) return;
  const ForwardJob job(call, pool);
  run_tasks<Task, &Task::run>(pool, job.work.tasks() * job.splits, job);
  if (job.splits > 1) run_tasks<Task, &Task::merge>(pool, job.work.tasks(), job);
}

}  // namespace
}  // namespace attnfuse
