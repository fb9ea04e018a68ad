// How a call is cut into tasks: each is a run of query tiles of one KV head.
#pragma once

#include "../vectors/memory.h"
#include "batches.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

// One task's part of the call. It has no tiles if its sequence has no queries.
struct TaskTiles {
  int64_t batch, kv_head, tiles;
  KeyRange keys;
  const QueryTile* first_tile;

  // The first block, from `key`'s on, in which the tiles see any key, trimmed to what they see.
  KeyRange block_from(int64_t key, KeyRange within) const {
    if (!first_tile->sparse.is_given()) return within.block_at(key);
    for (;; key = round_up(key + 1, kBlockKeys)) {
      int64_t next = kUnbounded;
      for (int64_t t = 0; t < tiles; ++t) next = min(next, first_tile[t].sparse.skip_from(key));
      if ((key = next) >= within.end) return {within.end, within.end};
      KeyRange seen = {};
      for (int64_t t = 0; t < tiles; ++t) seen = seen | first_tile[t].keys_in(within.block_at(key));
      if (!seen.empty()) return seen;
    }
  }
  KeyRange block_after(KeyRange block, KeyRange within) const {
    return block_from(round_up(block.end, kBlockKeys), within);
  }
};

// Roughly which rows a task works on. It is quicker to work out than a `TaskTiles`.
struct TaskExtent {
  const Call& call;
  int64_t batch, kv_head, first_position, positions;

  void prefetch_queries(const View& view, int64_t dims, auto& later) const {
    const int64_t first = call.sequences[batch].q_start + first_position;
    for (int64_t head = kv_head * call.group; head < (kv_head + 1) * call.group; ++head) {
      later.add(view, address(view, batch, head, first), positions, dims);
    }
  }

  // None if a window or a sparse mask makes them hard to tell.
  KeyRange keys() const {
    return {0, call.left < kUnbounded || call.sparse_runs ? 0 : call.sequences[batch].kv_len};
  }

  void prefetch_first_keys(const View& view, int64_t dims, auto& later) const {
    HeadRows{call, view, batch, kv_head}.prefetch_rows(keys().block_at(0), dims, later);
  }
};

class Work {
 public:
  // The `rank`th of a KV head's `ranks` tasks. Late queries see the most keys when causal, and they
  // go first, so that the last tasks to start are short.
  struct Place {
    int64_t head, rank, ranks;
    int64_t stride;  // from the number of this task to that of the head's next
  };

  static bool is_empty(const Call& call) { return !call.batch || !call.q_heads || !call.max_q_len; }

  // How many tasks to cut each item into: enough for four rounds of the threads, and for a last
  // round that leaves few of them idle.
  static int64_t cuts(int64_t items, int64_t least, const Pool& pool) {
    if (pool.threads == 1) return least;
    int64_t each = max(least, ceil_div(4 * pool.threads, items));
    while (16 * round_up(items * each, pool.threads) > 17 * items * each) ++each;
    return each;
  }

  Work(const Call& call, const Pool& pool, int64_t max_queries)
      : tiles_per_task(choose_tiles_per_task(call, pool, max_queries)),
        call_(call),
        runs_(count_runs()) {
    for (int64_t b = 0; b < call.batch; ++b) {
      if (starts_run(b)) runs_[run_count_++] = {tasks_, b * call.kv_heads, 0, ranks_of(b)};
      Run& run = runs_[run_count_ - 1];
      run.heads += call.kv_heads;
      tasks_ += call.kv_heads * run.ranks;
      is_even_ &= call.sequences[b].q_len == call.sequences[0].q_len &&
                  call.sequences[b].kv_len == call.sequences[0].kv_len;
      has_shared_keys |= run.ranks > 1;
    }
  }

  int64_t tasks() const { return tasks_; }

  // Numbers the tasks so that concurrent ones share a KV head, and so its keys in cache.
  Place head_by_head(int64_t task) const {
    const Run& run = run_of(task);
    const int64_t n = task - run.first_task;
    return {run.first_head + n / run.ranks, n % run.ranks, run.ranks, 1};
  }
  // Numbers them so that concurrent ones have different KV heads, if there are enough.
  Place rank_by_rank(int64_t task) const {
    const Run& run = run_of(task);
    const int64_t n = task - run.first_task;
    return {run.first_head + n % run.heads, n / run.heads, run.ranks, run.heads};
  }

  TaskExtent extent(Place place) const {
    const int64_t batch = place.head / call_.kv_heads, each = tiles_per_task * kTileWidth;
    const int64_t first = (place.ranks - 1 - place.rank) * each / call_.group;
    const int64_t positions =
        min(ceil_div(each, call_.group), call_.sequences[batch].q_len - first);
    return {call_, batch, place.head % call_.kv_heads, first, positions};
  }

  // A thread takes several tasks at a time, so that it can prefetch for the next one.
  Batches batches(int64_t tasks, const Pool& pool) const {
    return {pool, tasks, pool.threads == 1 ? tasks : tasks / ((is_even_ ? 4 : 32) * pool.threads)};
  }

  TaskTiles assign(Place place, QueryTile* tiles) const {
    const int64_t batch = place.head / call_.kv_heads, kv_head = place.head % call_.kv_heads;
    const int64_t first = (place.ranks - 1 - place.rank) * tiles_per_task * kTileWidth;
    const int64_t queries = call_.sequences[batch].q_len * call_.group - first;
    if (queries <= 0) return {batch, kv_head, 0, {0, 0}, tiles};
    const int64_t count = min(tiles_per_task, ceil_div(queries, kTileWidth));
    for (int64_t t = 0; t < count; ++t) {
      tiles[t].assign(call_, batch, kv_head, first + t * kTileWidth);
    }
    const int64_t begin = tiles[0].seen_by_any.begin, end = tiles[count - 1].seen_by_any.end;
    return {batch, kv_head, count, {begin - begin % kKeyAlignment, end}, tiles};
  }

  const int64_t tiles_per_task;
  bool has_shared_keys = false;  // whether any KV head has several tasks

 private:
  // Adjacent sequences whose heads each have the same number of tasks. So a short sequence beside
  // a long one gets no idle tasks.
  struct Run {
    int64_t first_task, first_head, heads, ranks;
  };

  static int64_t choose_tiles_per_task(const Call& call, const Pool& pool, int64_t max_queries) {
    const int64_t tiles = ceil_div(call.max_q_len * call.group, kTileWidth);
    const int64_t least = ceil_div(tiles, max<int64_t>(max_queries / kTileWidth, 1));
    return ceil_div(tiles, cuts(call.batch * call.kv_heads, least, pool));
  }

  int64_t ranks_of(int64_t b) const {
    const int64_t queries = call_.sequences[b].q_len * call_.group;
    return max<int64_t>(ceil_div(queries, tiles_per_task * kTileWidth), 1);
  }
  bool starts_run(int64_t b) const {
    if (b == 0) return true;
    return call_.sequences[b].q_len != call_.sequences[b - 1].q_len &&
           ranks_of(b) != ranks_of(b - 1);
  }
  int64_t count_runs() const {
    int64_t count = 0;
    for (int64_t b = 0; b < call_.batch; ++b) count += starts_run(b);
    return count;
  }

  const Run& run_of(int64_t task) const {
    int64_t low = 0;
    for (int64_t high = run_count_; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (runs_[middle].first_task <= task ? low : high) = middle;
    }
    return runs_[low];
  }

  const Call& call_;
  const Shared<Run> runs_;
  int64_t run_count_ = 0, tasks_ = 0;
  bool is_even_ = !call_.sparse_runs;
};

}  // namespace
}  // namespace attnfuse
