// Attention's matrix products for whole tiles of queries. A block of keys is copied into scratch
// once, and then serves all of a task's tiles from cache.
#pragma once

#include "gemm.h"
#include "keys.h"
#include "memory.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "scores.h"

namespace attnfuse {
namespace {

// to[word] = the tile's rows of a view, transposed.
template <class Format>
void read_tile(const QueryTile& tile, const View& view, int64_t start, int64_t dims, float* staging,
               Strip* to) {
  tile.read_transposed<Format>(view, start, 0, dims, staging,
                               [to](int64_t word, int v, Floats values) { to[word][v] = values; });
}

// scores[key] = scale * rows[key] . tile. Out of line, like the next, to have every register.
template <class Format, int kVectors = kTileVectors>
__attribute__((noinline)) void dot_with_tile(const float* rows, int64_t pitch, int64_t keys,
                                             int64_t dims, int64_t run_length, const Strip* tile,
                                             const float& scale, Strip* scores, Prefetcher& ahead) {
  multiply<Format, kVectors>(
      {rows, pitch, 1}, tile, keys, min(dims, run_length), &ahead,
      [scores, &scale](int64_t key, int v, Floats sum) { scores[key][v] = sum * scale; });
  for (int64_t first = run_length; first < dims; first += run_length) {
    const int64_t word = first / Format::kDepth;
    multiply<Format, kVectors>(
        {rows + word, pitch, 1}, tile + word, keys, min(dims - first, run_length), &ahead,
        [scores, &scale](int64_t key, int v, Floats sum) { scores[key][v] += sum * scale; });
  }
}

// sums[dim] = decay * sums[dim] + the sum over keys of weights[key] * rows[key][dim]. The
// weights come packed. Each block is summed from zero and then added, which keeps long sums
// accurate.
template <class Format, int kVectors = kTileVectors>
__attribute__((noinline)) void add_weighted_rows(const float* rows, int64_t pitch, int64_t keys,
                                                 int64_t dims, const Strip* weights,
                                                 const Strip& decay, Strip* sums,
                                                 Prefetcher& ahead) {
  multiply<Format, kVectors>({rows, 1, pitch}, weights, dims, keys, &ahead,
                             [sums, &decay](int64_t dim, int v, Floats sum) {
                               sums[dim][v] = fma(sums[dim][v], decay[v], sum);
                             });
}

template <class Format>
class TileProducts {
 public:
  static constexpr int64_t kKeys = kBlockKeys;  // at a time

  TileProducts(const Call& call, int64_t tiles, Arena& arena)
      : call_(call),
        q_strips_(round_up(words_of<Format>(call.head_dim), kLanes)),
        out_strips_(round_up(call.v_head_dim, kLanes)),
        k_pitch_(padded_pitch(words_of<Format>(call.head_dim))),
        v_pitch_(padded_pitch(call.v_head_dim)),
        keys_per_prefetch_(ceil_div(kBlockKeys, tiles)),
        q_(arena.take<Strip>(tiles * q_strips_)),
        out_(arena.take<Strip>(tiles * out_strips_)),
        k_(arena.take<float>(kBlockKeys * k_pitch_)),
        v_(arena.take<float>(words_of<Format>(kBlockKeys) * v_pitch_)),
        scores_(arena.take<Strip>(kBlockKeys)) {}

  void start(int64_t t, const QueryTile& tile, float* staging) {
    const int64_t start = call_.sequences[tile.batch].q_start;
    read_tile<Format>(tile, call_.q, start, call_.head_dim, staging, q_ + t * q_strips_);
    __builtin_memset(sums(t), 0, out_strips_ * sizeof(Strip));
    if (tile.count <= kTileWidth / 2) half_tile_ = t;
  }

  void load_block(int64_t batch, int64_t kv_head, KeyRange block, KeyRange next) {
    batch_ = batch, kv_head_ = kv_head, unfetched_ = next;
    first_key_ = block.begin;
    const HeadRows keys = {call_, call_.k, batch, kv_head},
                   values = {call_, call_.v, batch, kv_head};
    keys.read<Format>(block, call_.head_dim, k_, k_pitch_);
    values.read_across<Format>(block, call_.v_head_dim, v_, v_pitch_);
  }

  // Leaves the scores scaled and capped.
  void multiply_keys(int64_t t, KeyRange keys, Prefetcher& ahead) {
    ask_for_next_block(ahead);
    const auto dot = t == half_tile_ ? dot_with_tile<Format, kHalf> : dot_with_tile<Format>;
    dot(k_ + (keys.begin - first_key_) * k_pitch_, k_pitch_, keys.size(), call_.head_dim,
        kMaxRunLength, q_ + t * q_strips_, call_.scale, scores_, ahead);
    apply_softcap(call_.softcap, scores_, keys.size());
  }

  // While `change` runs, the scores are in `strips`, one for each key.
  void as_strips(auto change) { change(); }
  Strip* strips() const { return scores_; }

  void absorb(OnlineSoftmax& softmax, KeyRange keys, Strip& decay) {
    if (call_.dropout > 0) return softmax.absorb(scores_, keys.size(), decay);
    softmax.absorb<Format>(scores_, keys.size(), decay);
  }

  void multiply_values(int64_t t, KeyRange keys, const Strip& decay, Prefetcher& ahead) {
    // For dropout's sake, `absorb` left them unpacked.
    if (call_.dropout > 0) pack_strips<Format>(scores_, keys.size());
    const auto add = t == half_tile_ ? add_weighted_rows<Format, kHalf> : add_weighted_rows<Format>;
    add(v_ + (keys.begin - first_key_) / Format::kDepth * v_pitch_, v_pitch_, keys.size(),
        call_.v_head_dim, scores_, decay, sums(t), ahead);
  }

  // [dim], not yet normalised.
  Strip* sums(int64_t t) { return out_ + t * out_strips_; }

 private:
  // Each tile asks for its share of the next block, so that copying it never waits for memory.
  void ask_for_next_block(Prefetcher& ahead) {
    const KeyRange keys = unfetched_ & KeyRange{0, unfetched_.begin + keys_per_prefetch_};
    unfetched_.begin = keys.end;
    HeadRows{call_, call_.k, batch_, kv_head_}.ask_for(keys, call_.head_dim, ahead);
    HeadRows{call_, call_.v, batch_, kv_head_}.ask_for(keys, call_.v_head_dim, ahead);
  }

  const Call& call_;
  const int64_t q_strips_, out_strips_, k_pitch_, v_pitch_, keys_per_prefetch_;
  Strip* const q_;       // [tile][dim]
  Strip* const out_;     // [tile][dim]
  float* const k_;       // [key][dim]
  float* const v_;       // [key][dim]
  Strip* const scores_;  // [key]
  int64_t batch_ = 0, kv_head_ = 0, first_key_ = 0;
  KeyRange unfetched_ = {};
  // A last tile that is at most half full. The products leave junk in its upper lanes.
  int64_t half_tile_ = -1;
};

}  // namespace
}  // namespace attnfuse
