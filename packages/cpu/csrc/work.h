// How a call is cut into tasks: each is a run of query tiles of one KV head.
#pragma once

#include "memory.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

// One task's part of the call. It has no tiles if its queries are all padding.
struct Share {
  int64_t batch, kv_head, tiles;
  KeyRange keys;
};

struct Work {
  // The `rank`th task of a KV head. Late queries see the most keys when causal, and they go first,
  // so that the last tasks to start are short.
  struct Place {
    int64_t head, rank;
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
      : call(call), heads(call.batch * call.kv_heads) {
    const int64_t tiles = ceil_div(call.max_q_len * (call.q_heads / call.kv_heads), kTileWidth);
    const int64_t least = ceil_div(tiles, max<int64_t>(max_queries / kTileWidth, 1));
    tiles_per_task = ceil_div(tiles, cuts(heads, least, pool));
    tasks_per_head = ceil_div(tiles, tiles_per_task);
  }

  int64_t tasks() const { return heads * tasks_per_head; }
  // Two ways to number the tasks. In this one, those that run together share their keys in cache.
  Place head_by_head(int64_t task) const { return {task / tasks_per_head, task % tasks_per_head}; }
  // In this one they have different keys, if there are enough heads.
  Place rank_by_rank(int64_t task) const { return {task % heads, task / heads}; }

  Share assign(Place place, QueryTile* tiles) const {
    const int64_t batch = place.head / call.kv_heads, kv_head = place.head % call.kv_heads;
    const int64_t first = (tasks_per_head - 1 - place.rank) * tiles_per_task * kTileWidth;
    const int64_t queries = call.sequences[batch].q_len * (call.q_heads / call.kv_heads) - first;
    if (queries <= 0) return {batch, kv_head, 0, {0, 0}};
    const int64_t count = min(tiles_per_task, ceil_div(queries, kTileWidth));
    for (int64_t t = 0; t < count; ++t)
      tiles[t].assign(call, batch, kv_head, first + t * kTileWidth);
    const int64_t end = tiles[count - 1].seen_by_any.end;
    return {batch, kv_head, count, {tiles[0].keys_in({0, end}).begin, end}};
  }

  const Call& call;
  const int64_t heads;
  int64_t tiles_per_task, tasks_per_head;
};

// Calls `method(index)` on a new `Task(job, arena)` for each index, in the thread's own scratch.
template <class Task, auto kMethod, class Job>
void run_tasks(const Pool& pool, int64_t tasks, const Job& job) {
  Arena counter(nullptr);
  Task(job, counter);
  const Pool::Task task = [](const void* erased, int64_t index, char* scratch) {
    Arena arena(scratch);
    (Task(*static_cast<const Job*>(erased), arena).*kMethod)(index);
  };
  pool.run(pool, tasks, counter.used(), task, &job);
}

}  // namespace
}  // namespace attnfuse
