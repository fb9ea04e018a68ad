// The forward pass. A task takes a few tiles of queries through their keys, block by block.
// `Products` does the two matrix products, in whichever way suits the number of queries.
#pragma once

#include "../tiles/dropout.h"
#include "../tiles/interpreter.h"
#include "../tiles/mask_summary.h"
#include "../tiles/negligible.h"
#include "../tiles/online_softmax.h"
#include "../tiles/query_tile.h"
#include "../tiles/scores.h"
#include "../tiles/tile_products.h"
#include "../tiles/work.h"
#include "../vectors/memory.h"
#include "forward_job.h"
#include "row_products.h"

namespace attnfuse {
namespace {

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

  // A value that is not finite makes every query of its tile NaN, so checking one is enough.
  Ints is_nan = {};
  for (int64_t dim = 0; dim < call.v_head_dim; dim += kLanes) {
    is_nan |= load<Floats>(sums[0] + dim) * 0 != 0;
  }
  if (any(is_nan)) __atomic_store_n(&job.wrote_nan[tile.batch], true, __ATOMIC_RELAXED);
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
        negligible_(call_, job.summary, tiles_, staging_),
        score_mod_(call_, Products::kKeys, arena) {}

  void run(int64_t index, bool has_next) {
    const ForwardJob::Part part = job_.part(index);
    const Work::Place place = job_.place_of(part.task);
    const TaskTiles share = job_.work.assign(place, tiles_);
    if (job_.skips(share)) return;
    const KeyRange keys = job_.keys_of(part, share.keys);
    negligible_.start(share);
    look_ahead(place, share.tiles * products_.work(tiles_[0], keys.size()),
               has_next ? index + 1 : -1);
    for (int64_t t = 0; t < share.tiles; ++t) {
      products_.start(t, tiles_[t], staging_);
      softmax_[t].start(tiles_[t], part.split + part.visit == 0 ? call_.sinks : View{});
    }

    // Negligible keys (mask_summary.h) go last, when the peaks that may rule them out are known.
    if (attend(share, keys, Visibility::kVisible)) attend(share, keys, Visibility::kNegligible);

    if (part.visit > 0) return add_to(part, softmax_[0], products_.sums(0));
    if (job_.is_split) {
      job_.softmax_of(part) = softmax_[0];
      const size_t bytes = tiles_[0].count * job_.pitch * sizeof(float);
      __builtin_memcpy(job_.sums_of(part).data, products_.sums(0).data, bytes);
      return;
    }
    for (int64_t t = 0; t < share.tiles; ++t) {
      write_outputs(job_, tiles_[t], softmax_[t], products_.sums(t));
    }
  }

  // Joins the splits of one tile, in order, so that the result does not depend on timing.
  void merge(int64_t task, bool) {
    if (job_.skips(job_.work.assign(job_.place_of(task), tiles_))) return;
    const ForwardJob::Part first = {task, 0};
    for (int64_t split = 1; split < job_.splits; ++split) {
      add_to(first, job_.softmax_of({task, split}), job_.sums_of({task, split}));
    }
    write_outputs(job_, tiles_[0], job_.softmax_of(first), job_.sums_of(first));
  }

 private:
  // Adds the results of other keys to a split's.
  void add_to(ForwardJob::Part part, const OnlineSoftmax& softmax, Sums more) const {
    const Sums sums = job_.sums_of(part);
    Strip decay, weight;
    job_.softmax_of(part).merge(softmax, decay, weight);
    for (int lane = 0; lane < tiles_[0].count; ++lane) {
      const Floats before = splat(floats(&decay)[lane]), after = splat(floats(&weight)[lane]);
      float* const to = sums[lane];
      for (int64_t dim = 0; dim < sums.pitch; dim += kLanes) {
        store(to + dim, load<Floats>(to + dim) * before + load<Floats>(more[lane] + dim) * after);
      }
    }
  }

  // `work` is this task's, and `next` the thread's next task, or -1.
  void look_ahead(Work::Place place, int64_t work, int64_t next) {
    auto& later = ahead_.later;
    later.clear();
    following_ = {};
    const bool has_queries = work > 0 && !job_.is_split;
    if (has_queries) job_.work.extent(place).prefetch_queries(call_.out, call_.v_head_dim, later);
    if (next >= 0) {
      const ForwardJob::Part part = job_.part(next);
      const TaskExtent extent = job_.work.extent(job_.place_of(part.task));
      if (has_queries) extent.prefetch_queries(call_.q, call_.head_dim, later);
      const KeyRange keys = job_.keys_of(part, extent.keys());
      following_ = {extent.batch, extent.kv_head, keys.block_at(keys.begin)};
    }
    if (has_queries) later.spread_over(call_.right == 0 ? work / 2 : work);
  }

  // The block, and as many visible ones right after it as the products take at a time.
  KeyRange extended(const TaskTiles& share, KeyRange run, KeyRange keys) const {
    const auto is_visible = [&](KeyRange block) {
      return job_.summary.visibility(tiles_[0], block) == Visibility::kVisible;
    };
    if (Products::kKeys == kBlockKeys || !is_visible(run)) return run;
    while (run.size() + kBlockKeys <= products_.max_keys()) {
      const KeyRange next = share.block_after(run, keys);
      if (next.begin != run.end || !is_visible(next)) break;
      run.end = next.end;
    }
    return run;
  }

  // Goes through the blocks of one visibility, and returns whether it passed any negligible one by.
  bool attend(const TaskTiles& share, KeyRange keys, Visibility wanted) {
    bool found_negligible = false;
    for (KeyRange block = extended(share, share.block_from(keys.begin, keys), keys);
         !block.empty();) {
      const KeyRange next = extended(share, share.block_after(block, keys), keys);
      const Block upcoming = next.empty() ? following_ : Block{share.batch, share.kv_head, next};
      bool loaded = false;
      for (int64_t t = 0; t < share.tiles; ++t) {
        const KeyRange seen = tiles_[t].keys_in(block);
        const Visibility visibility = job_.summary.visibility(tiles_[t], seen);
        found_negligible |= visibility == Visibility::kNegligible;
        if (visibility != wanted) continue;
        if (wanted == Visibility::kNegligible &&
            !negligible_.are_needed(t, seen, block, softmax_[t]))
          continue;
        if (!loaded) products_.load_block({share.batch, share.kv_head, block}, upcoming);
        loaded = true;
        attend_to_block(t, seen);
      }
      block = next;
    }
    return found_negligible;
  }

  void attend_to_block(int64_t t, KeyRange keys) {
    const ScoreBlock scores = {call_, job_.summary, tiles_[t], keys, products_.strips(), staging_};
    ahead_.soon.clear();
    scores.prefetch_terms(ahead_);
    products_.multiply_keys(t, tiles_[t], keys, ahead_);
    if (scores.is_biased_or_hidden()) {
      products_.as_strips([&] {
        score_mod_.modify(scores);
        scores.add_biases_and_hide();
        score_mod_.check(scores);
      });
    }
    if constexpr (requires { products_.zero_hidden_values(tiles_[t], keys); }) {
      if (job_.zeroes_hidden_values) products_.zero_hidden_values(tiles_[t], keys);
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
  NegligibleBlocks negligible_;
  Interpreter score_mod_;
  Prefetcher ahead_;
  Block following_ = {};  // the first of this thread's next task
};

template <class Products>
void forward_pass(const ForwardJob& job, const Pool& pool) {
  using Task = ForwardTask<Products>;
  run_tasks<Task, &Task::run>(pool, job.batches(pool), job);
  if (job.is_split) run_tasks<Task, &Task::merge>(pool, {pool, job.work.tasks(), 1}, job);
}

template <class Format>
void forward(const Call& call, const Pool& pool) {
  if (Work::is_empty(call)) return;
  Shared<bool> wrote_nan(call.batch);
  const ForwardJob job(call, pool, wrote_nan, false);
  if (!RowProducts<Format>::suits(call)) {
    forward_pass<TileProducts<Format>>(job, pool);
  } else if (RowProducts<Format>::suits_pairs(call)) {
    forward_pass<RowProducts<Format>>(job, pool);
  } else {
    forward_pass<RowProducts<Float32Format>>(job, pool);
  }
  // A NaN in a hidden value survives its weight of 0. That is rare, so we zero hidden values only
  // in a second pass, if the first one wrote a NaN.
  if (may_hide(call) && __builtin_memchr(&wrote_nan[0], true, call.batch)) {
    forward_pass<TileProducts<Format>>({call, pool, wrote_nan, true}, pool);
  }
}

}  // namespace
}  // namespace attnfuse
