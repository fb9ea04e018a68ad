// The forward pass. A task takes a few tiles of queries through their keys, block by block.
// `Products` does the two matrix products, in whichever way suits the number of queries.
#pragma once

#include "dropout.h"
#include "faint.h"
#include "memory.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "row_products.h"
#include "scores.h"
#include "survey.h"
#include "tile_products.h"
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
  ForwardJob(const Call& call, const Pool& pool, bool silences_hidden_values)
      : call(call),
        silences_hidden_values(silences_hidden_values),
        survey(call, pool),
        work(call, pool, kMaxForwardQueries),
        splits(work.tiles_per_task > 1 ? 1 : count_splits(pool)),
        pitch(round_up(call.v_head_dim, kLanes)),
        partial_queries(min<int64_t>(call.max_q_len * call.group, kTileWidth)),
        partial_softmax(splits > 1 ? work.tasks() * splits : 0),
        partial_sums(splits > 1 ? work.tasks() * splits * partial_queries * pitch + 1 : 0) {}

  // In [B, S, H, D], a head's rows are short pieces of many pages. So a thread takes the same short
  // range of keys for one head after another, while those pages are fresh in its caches.
  bool interleaves_heads() const {
    return call.kv_heads > 1 && call.k.strides[1] < call.k.strides[2] && work.tasks() == call.batch * call.kv_heads && call.max_q_len * call.group <= tune(10, 32) && call.longest_kv >= 2 * tune(9, 384);
  }

  int64_t count_splits(const Pool& pool) const {
    if (interleaves_heads()) return call.longest_kv / tune(9, 384);
    return min(Work::cuts(work.tasks(), 1, pool), max<int64_t>(call.longest_kv / kMinSplitKeys, 1));
  }

  struct Part {
    int64_t task, split;
  };
  Part part(int64_t index) const {
    if (splits == 1) return {index, 0};
    const int64_t heads = interleaves_heads() ? call.kv_heads : 1, row = index / heads;
    return {row / splits * heads + index % heads, row % splits};
  }

  Sums sums_of_split(int64_t index) const {
    return {&partial_sums[index * partial_queries * pitch], pitch};
  }

  const Call& call;
  const bool silences_hidden_values;
  const Survey survey;
  const Work work;
  const int64_t splits, pitch, partial_queries;
  const Shared<OnlineSoftmax> partial_softmax;  // [task][split]
  const Shared<float> partial_sums;             // [task][split][query][dim]
  mutable bool wrote_nan = false;
};

inline void write_outputs(const ForwardJob& job, const QueryTile& tile,
                          const OnlineSoftmax& softmax, Sums sums) {
  const Call& call = job.call;
  const int64_t start = call.sequences[tile.batch].q_start;
  Strip factors;
  for (int v = 0; v < tile.vectors; ++v) {
    factors[v] = softmax.inverse_total(v) * float(1 / (1 - call.dropout));
  }
  for (int lane = 0; lane < tile.count; ++lane) {
    const float factor = floats(&factors)[lane];
    write_row(call.out, sums[lane], factor, call.v_head_dim, tile.row(call.out, lane, start));
  }
  softmax.write_lse(tile, call.lse, start);

  // A value that is not finite spoils every query of its tile, so one of them shows it.
  Ints is_nan = {};
  for (int64_t dim = 0; dim < call.v_head_dim; dim += kLanes) {
    is_nan |= load<Floats>(sums[0] + dim) * 0 != 0;
  }
  if (any(is_nan)) __atomic_store_n(&job.wrote_nan, true, __ATOMIC_RELAXED);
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
        staging_(arena.take<float>(staging_size(call_, Products::kKeys))),
        faint_(call_, job.survey, tiles_, staging_) {}

  void run(int64_t index, bool has_next) {
    const auto [task, split] = job_.part(index);
    const Work::Place place = job_.work.head_by_head(task);
    const Share share = job_.work.assign(place, tiles_);
    if (share.tiles == 0) return;
    faint_.start(share);
    if constexpr (Products::kKeys == kBlockKeys) {
      if (job_.splits == 1) look_ahead(place, share, index, has_next);
    }
    for (int64_t t = 0; t < share.tiles; ++t) {
      products_.start(t, tiles_[t], staging_);
      softmax_[t].start(tiles_[t], split == 0 ? call_.sinks : View{});
    }

    // Faint keys (survey.h) go last: by then it is known whether any query needs them.
    const KeyRange keys = part_of(share.keys, split);
    if (attend(share, keys, Visibility::kVisible)) attend(share, keys, Visibility::kFaint);

    if (job_.splits > 1) {
      job_.partial_softmax[task * job_.splits + split] = softmax_[0];
      const size_t bytes = tiles_[0].count * job_.pitch * sizeof(float);
      __builtin_memcpy(job_.sums_of_split(task * job_.splits + split).data, products_.sums(0).data, bytes);
      return;
    }
    for (int64_t t = 0; t < share.tiles; ++t) {
      write_outputs(job_, tiles_[t], softmax_[t], products_.sums(t));
    }
  }

  // Joins the splits of one tile, in order, so that the result does not depend on timing.
  void merge(int64_t task, bool) {
    if (job_.work.assign(job_.work.head_by_head(task), tiles_).tiles == 0) return;
    const int64_t first = task * job_.splits;
    OnlineSoftmax& softmax = job_.partial_softmax[first];
    const Sums sums = job_.sums_of_split(first);
    for (int64_t split = 1; split < job_.splits; ++split) {
      Strip decay, weight;
      softmax.merge(job_.partial_softmax[first + split], decay, weight);
      const Sums more = job_.sums_of_split(first + split);
      for (int lane = 0; lane < tiles_[0].count; ++lane) {
        for (int64_t dim = 0; dim < job_.pitch; dim += kLanes) {
          store(sums[lane] + dim, load<Floats>(sums[lane] + dim) * floats(&decay)[lane] +
                                      load<Floats>(more[lane] + dim) * floats(&weight)[lane]);
        }
      }
    }
    write_outputs(job_, tiles_[0], softmax, sums);
  }

 private:
  void look_ahead(Work::Place place, const Share& share, int64_t task, bool has_next) {
    auto& later = ahead_.later;
    later.clear();
    if (tune(5, 0)) return;
    job_.work.outline(place).ask_for_queries(call_.out, call_.v_head_dim, later);
    if (has_next) {
      const Outline next = job_.work.outline(job_.work.head_by_head(task + 1));
      next.ask_for_queries(call_.q, call_.head_dim, later);
      next.ask_for_keys(call_.k, call_.head_dim, later);
      next.ask_for_keys(call_.v, call_.v_head_dim, later);
    }
    later.spread_over(share.tiles * products_.work(tiles_[0], share.keys.size()) / (call_.right ? 1 : 2));
  }

  KeyRange part_of(KeyRange keys, int64_t split) const {
    if (job_.splits == 1) return keys;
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
        if (wanted == Visibility::kFaint && !faint_.are_needed(t, seen, block, softmax_[t]))
          continue;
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
    ahead_.soon.clear();
    scores.ask_for_terms(ahead_);
    products_.multiply_keys(t, tiles_[t], keys, ahead_);
    if (scores.is_biased_or_hidden()) products_.as_strips([&] { scores.add_biases_and_hide(); });
    if constexpr (requires { products_.silence_hidden_values(tiles_[t], keys); }) {
      if (job_.silences_hidden_values) products_.silence_hidden_values(tiles_[t], keys);
    }
    Strip decay;
    products_.absorb(softmax_[t], tiles_[t], keys, decay);
    if (call_.dropout > 0) products_.as_strips([&] { drop(call_, tiles_[t], keys, scores.data); });
    products_.multiply_values(t, tiles_[t], keys, decay, ahead_);
  }

  const ForwardJob& job_;
  const Call& call_;
  Products products_;
  QueryTile* const tiles_;
  OnlineSoftmax* const softmax_;
  float* const staging_;
  FaintKeys faint_;
  Prefetcher ahead_;
};

// Returns whether some output may be NaN.
template <class Products>
bool forward_pass(const Call& call, const Pool& pool, bool silences_hidden_values) {
  using Task = ForwardTask<Products>;
  const ForwardJob job(call, pool, silences_hidden_values);
  const int64_t tasks = job.work.tasks() * job.splits;
  run_tasks<Task, &Task::run>(pool, tasks, job.work.batch_size(tasks, pool), job);
  if (job.splits > 1) run_tasks<Task, &Task::merge>(pool, job.work.tasks(), 1, job);
  return job.wrote_nan;
}

template <class Format>
void forward(const Call& call, const Pool& pool) {
  if (Work::is_empty(call)) return;
  const bool wrote_nan = RowProducts::suits(call)
                             ? forward_pass<RowProducts>(call, pool, false)
                             : forward_pass<TileProducts<Format>>(call, pool, false);
  // A hidden key has a weight of 0, which does not silence a NaN in its value. That is rare, so it
  // is looked for only once the harm has shown.
  if (wrote_nan && may_hide(call)) forward_pass<TileProducts<Format>>(call, pool, true);
}

}  // namespace
}  // namespace attnfuse
