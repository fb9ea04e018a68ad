// What the tasks of one backward pass share.
#pragma once

#include "../tiles/mask_summary.h"
#include "../tiles/work.h"
#include "turns.h"

namespace attnfuse {
namespace {

// A task's queries are read again for each block of keys, so they should stay in L2. CPUs with
// sixteen lanes have 1 MiB of it or more.
inline int64_t max_backward_queries(const Call& call) {
  return kLanes == 16 && call.head_dim + call.v_head_dim <= 160 ? 384 : 256;
}

// A key's gradient is a sum over the queries of its KV head. With this few, their rounding errors
// do not average out. So they always recompute their softmax, and sum dot products in shorter runs,
// unless bfloat16's own rounding would hide the gain.
constexpr int64_t kFewQueries = 16, kShortRunLength = 8;

struct BackwardJob {
  BackwardJob(const Call& call, const Gradients& gradients, const Pool& pool)
      : call(call),
        gradients(gradients),
        summary(call, pool),
        work(call, pool, max_backward_queries(call)),
        few(!gradients.partial && call.max_q_len * call.group <= kFewQueries),
        run_length(few && call.q.dtype != DType::kBFloat16 ? kShortRunLength : kMaxRunLength),
        trains_bias(any_bias_gradient()),
        takes_turns(trains_bias || work.has_shared_keys),
        turns(takes_turns ? work.tasks() : 0),
        turns_at_sources(gradients.source_sum_copies ? work.tasks() : 0) {}

  bool any_bias_gradient() const {
    for (int n = 0; n < call.bias_count; ++n) {
      if (gradients.biases[n].data) return true;
    }
    return false;
  }

  // Calls `run(copy)`, with a copy of `source_sums` that no other task is using. Each copy goes
  // from task to task in a fixed order, so every run gives the same bits.
  void with_source_sums(int64_t task, auto run) const {
    const int64_t copies = gradients.source_sum_copies;
    if (!copies) return run(0);
    Turn{&turns_at_sources[task], copies, task / copies}.take(kUnbounded,
                                                              [&] { run(task % copies); });
  }

  // The tasks of a KV head add to the same keys. But any two tasks may add to one broadcast bias,
  // so with a bias's gradient all form one chain.
  Turn turn_of(int64_t task, Work::Place place) const {
    if (!takes_turns) return {};
    return trains_bias ? Turn{&turns[task], 1, task} : Turn{&turns[task], place.stride, place.rank};
  }

  // Tasks that take turns must start in order.
  Batches batches(const Pool& pool) const {
    const bool waits = (takes_turns || gradients.source_sum_copies) && pool.threads > 1;
    return waits ? Batches(pool, work.tasks(), 1) : work.batches(work.tasks(), pool);
  }

  // For a task's prefetches: the rows that it writes last, and those that the next reads first.
  void prefetch_later(Work::Place place, int64_t next_task, auto& later) const {
    const TaskExtent own = work.extent(place);
    if (place.ranks == 1) {
      own.prefetch_first_keys(gradients.k, call.head_dim, later);
      own.prefetch_first_keys(gradients.v, call.v_head_dim, later);
    }
    own.prefetch_queries(gradients.q, call.head_dim, later);
    if (next_task < 0) return;
    const TaskExtent next = work.extent(work.rank_by_rank(next_task));
    next.prefetch_queries(call.q, call.head_dim, later);
    next.prefetch_queries(gradients.out, call.v_head_dim, later);
    if (call.longest_kv > kBlockKeys) next.prefetch_queries(call.out, call.v_head_dim, later);
    next.prefetch_first_keys(call.k, call.head_dim, later);
    next.prefetch_first_keys(call.v, call.v_head_dim, later);
  }

  // The next block's keys and values, and this block's rows of their gradients. Each tile `t` asks
  // for an equal part, to spread them over the block's work.
  void prefetch_soon(const TaskTiles& share, bool is_alone, int64_t t, KeyRange block,
                     auto& soon) const {
    const auto ask = [&](const View& k, const View& v, KeyRange keys) {
      HeadRows{call, k, share.batch, share.kv_head}.prefetch_rows(keys, call.head_dim, soon);
      HeadRows{call, v, share.batch, share.kv_head}.prefetch_rows(keys, call.v_head_dim, soon);
    };
    const int64_t each = ceil_div(kBlockKeys, share.tiles), first = block.begin + t * each;
    const KeyRange now = block & KeyRange{first, first + each};
    if (!is_alone) {
      ask(gradients.k_sum, gradients.v_sum, now);
    } else if (block.begin >= kBlockKeys) {  // `prefetch_later` has the first block's.
      ask(gradients.k, gradients.v, now);
    }
    ask(call.k, call.v, share.keys & KeyRange{first + kBlockKeys, first + kBlockKeys + each});
  }

  const Call& call;
  const Gradients& gradients;
  const MaskSummary summary;
  const Work work;
  const bool few;
  const int64_t run_length;
  const bool trains_bias, takes_turns;
  const Shared<Progress> turns, turns_at_sources;
};

}  // namespace
}  // namespace attnfuse
