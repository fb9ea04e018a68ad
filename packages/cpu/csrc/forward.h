// The forward pass. A task takes a few tiles of queries through their keys, block by block; each
// block is copied into scratch once and then serves all of the task's tiles from cache.
#pragma once

#include "abi.h"
#include "dropout.h"
#include "gemm.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "scores.h"

namespace attnfuse {
namespace {

// Whole register tiles, whole vectors and whole dropout draws.
constexpr int64_t kBlockKeys = 96;
// Enough queries to make the copy of a block cheap, and few enough to stay in L2.
constexpr int64_t kMaxTaskQueries = 256;
constexpr int64_t kMinTasksPerThread = 4;

template <class Format>
class ForwardTask {
 public:
  ForwardTask(const Call& call, int64_t tiles, Arena& arena)
      : call_(call),
        q_strips_(round_up(call.head_dim, kLanes)),
        out_strips_(round_up(call.v_head_dim, kLanes)),
        k_pitch_(padded_pitch(call.head_dim)),
        v_pitch_(padded_pitch(call.v_head_dim)),
        capacity_(tiles),
        tiles_(arena.take<QueryTile>(tiles)),
        softmax_(arena.take<OnlineSoftmax>(tiles)),
        q_(arena.take<Strip>(tiles * q_strips_)),
        out_(arena.take<Strip>(tiles * out_strips_)),
        k_(arena.take<float>(kBlockKeys * k_pitch_)),
        v_(arena.take<float>(kBlockKeys * v_pitch_)),
        scores_(arena.take<Strip>(kBlockKeys)),
        staging_(arena.take<float>(kLanes * max(kBlockKeys, max(q_strips_, out_strips_)))) {}

  void run(int64_t batch, int64_t kv_head, int64_t first_query) {
    const Sequence& sequence = call_.sequences[batch];
    const int64_t queries = sequence.q_len * (call_.q_heads / call_.kv_heads) - first_query;
    if (queries <= 0) return;
    const int64_t tiles = min(capacity_, ceil_div(queries, kTileWidth));
    for (int64_t t = 0; t < tiles; ++t) {
      tiles_[t].assign(call_, batch, kv_head, first_query + t * kTileWidth);
      start(t, sequence);
    }

    const KeyRange keys = {aligned(tiles_[0].seen_by_any).begin, tiles_[tiles - 1].seen_by_any.end};
    for (int64_t first = keys.begin; first < keys.end; first += kBlockKeys) {
      const KeyRange block = keys & KeyRange{first, first + kBlockKeys};
      copy_block(batch, kv_head, sequence.kv_start + first, block.size());
      for (int64_t t = 0; t < tiles; ++t) {
        const KeyRange seen = block & aligned(tiles_[t].seen_by_any);
        if (seen.empty()) continue;
        const ScoreBlock scores = {call_, tiles_[t], seen, scores_, staging_};
        scores.prefetch_terms();
        multiply_keys(t, seen.begin - first, seen.size());
        if (call_.softcap != 0) scores.cap();
        scores.add_biases_and_hide();
        Strip decay;
        softmax_[t].absorb(scores_, seen.size(), decay);
        if (call_.dropout > 0) drop(call_, tiles_[t], seen, scores_);
        multiply_values(t, seen.begin - first, seen.size(), decay);
      }
    }
    for (int64_t t = 0; t < tiles; ++t) finish(t, sequence);
  }

 private:
  // Starts the range where both a dropout draw and a packed word of values start.
  static KeyRange aligned(KeyRange keys) {
    static_assert(kKeysPerDraw % Format::kDepth == 0 && kBlockKeys % kKeysPerDraw == 0);
    return {keys.begin - keys.begin % kKeysPerDraw, keys.end};
  }

  static float* floats(Strip* strips) { return reinterpret_cast<float*>(strips); }

  void start(int64_t t, const Sequence& sequence) {
    Strip* q = q_ + t * q_strips_;
    tiles_[t].read_transposed(call_.q, sequence.q_start, 0, call_.head_dim, staging_,
                              [q](int64_t dim, int v, Floats values) { q[dim][v] = values; });
    pack_rows<Format>(floats(q), call_.head_dim, kTileWidth, kTileWidth);
    __builtin_memset(out_ + t * out_strips_, 0, out_strips_ * sizeof(Strip));

    Strip sinks;
    for (Floats& none : sinks) none = splat(-kInfinity);
    if (call_.sinks.data) tiles_[t].read_per_head(call_.sinks, sinks);
    softmax_[t].start(sinks);
  }

  void copy_block(int64_t batch, int64_t kv_head, int64_t first, int64_t keys) {
    for (int64_t n = 0; n < keys; ++n) {
      float* key = k_ + n * k_pitch_;
      read_row(call_.k, address(call_.k, batch, kv_head, first + n), call_.head_dim, key);
      Format::pack_row(key, call_.head_dim);
      float* value = v_ + n * v_pitch_;
      read_row(call_.v, address(call_.v, batch, kv_head, first + n), call_.v_head_dim, value);
    }
    pack_rows<Format>(v_, keys, call_.v_head_dim, v_pitch_);
  }

  // Kept out of line, so that the register tile has every register to itself.
  __attribute__((noinline)) void multiply_keys(int64_t t, int64_t first, int64_t keys) {
    multiply<Format>({k_ + first * k_pitch_, k_pitch_, 1}, q_ + t * q_strips_, keys, call_.head_dim,
                     [scores = scores_, &scale = call_.scale](int64_t key, int v, Floats sum) {
                       scores[key][v] = sum * scale;
                     });
  }

  // Each block is summed from zero and then added, which keeps long sums accurate.
  __attribute__((noinline)) void multiply_values(int64_t t, int64_t first, int64_t keys,
                                                 const Strip& decay) {
    pack_rows<Format>(floats(scores_), keys, kTileWidth, kTileWidth);
    const Scalars values = {v_ + first / Format::kDepth * v_pitch_, 1, v_pitch_};
    multiply<Format>(values, scores_, call_.v_head_dim, keys,
                     [out = out_ + t * out_strips_, &decay](int64_t dim, int v, Floats sum) {
                       out[dim][v] = fma(out[dim][v], decay[v], sum);
                     });
  }

  void finish(int64_t t, const Sequence& sequence) {
    const QueryTile& tile = tiles_[t];
    const float boost = 1 / (1 - call_.dropout);
    Strip factor;
    for (int v = 0; v < kTileVectors; ++v) factor[v] = softmax_[t].inverse_total(v) * boost;
    tile.write_transposed(out_ + t * out_strips_, factor, call_.v_head_dim, staging_, call_.out,
                          sequence.q_start);
    for (int lane = 0; lane < tile.count; ++lane) {
      store(tile.row(call_.lse, lane, sequence.q_start), softmax_[t].lse(lane));
    }
  }

  const Call& call_;
  const int64_t q_strips_, out_strips_, k_pitch_, v_pitch_, capacity_;
  QueryTile* const tiles_;
  OnlineSoftmax* const softmax_;
  Strip* const q_;       // [tile][dim]
  Strip* const out_;     // [tile][dim], not yet normalised
  float* const k_;       // [key][dim]
  float* const v_;       // [key][dim]
  Strip* const scores_;  // [key]
  float* const staging_;
};

template <class Format>
void forward(const Call& call, const Pool& pool) {
  struct Job {
    const Call& call;
    int64_t tiles_per_task, tasks_per_head;
  };
  const int64_t heads = call.batch * call.kv_heads;
  if (heads == 0 || call.q_heads == 0 || call.max_q_len == 0) return;
  const int64_t tiles = ceil_div(call.max_q_len * (call.q_heads / call.kv_heads), kTileWidth);
  const int64_t cuts = max(ceil_div(tiles, kMaxTaskQueries / kTileWidth),
                           ceil_div(kMinTasksPerThread * pool.threads, heads));
  const int64_t tiles_per_task = ceil_div(tiles, cuts);
  const Job job = {call, tiles_per_task, ceil_div(tiles, tiles_per_task)};

  Arena counter(nullptr);
  ForwardTask<Format>(call, tiles_per_task, counter);
  const Pool::Task task = [](const void* erased, int64_t index, char* scratch) {
    const auto& [call, tiles_per_task, tasks_per_head] = *static_cast<const Job*>(erased);
    const int64_t head = index / tasks_per_head;
    // Late queries see the most keys when causal. They go first, so that the last tasks are short.
    const int64_t first_tile = (tasks_per_head - 1 - index % tasks_per_head) * tiles_per_task;
    Arena arena(scratch);
    ForwardTask<Format>(call, tiles_per_task, arena)
        .run(head / call.kv_heads, head % call.kv_heads, first_tile * kTileWidth);
  };
  pool.run(pool, heads * job.tasks_per_head, counter.used(), task, &job);
}

}  // namespace
}  // namespace attnfuse
