// Attention's matrix products for whole tiles of queries. Scores have queries in their lanes, which
// suits softmax. Sums of values have head dims there, so they waste no lane on a ragged tile.
#pragma once

#include "../products/gemm.h"
#include "../vectors/memory.h"
#include "keys.h"
#include "online_softmax.h"
#include "query_tile.h"
#include "scores.h"

namespace attnfuse {
namespace {

// to[word] = the tile's rows of a view, transposed.
template <class Format>
__attribute__((noinline)) void read_tile(const QueryTile& tile, const View& view, int64_t start,
                                         int64_t dims, float* staging, Strip* to) {
  tile.read_transposed<Format>(view, start, 0, dims, staging,
                               [to](int64_t word, int v, Floats values) { to[word][v] = values; });
}

// scores[key] = scale * rows[key] . tile. Out of line, like the next, to have every register.
template <class Format>
void dot_with_tile(Rows rows, int64_t keys, int64_t dims, int64_t run_length, const Strip* tile,
                   int vectors, const float& scale, Strip* scores, Prefetcher& ahead) {
  with_vectors(vectors, [=, &scale, &ahead]<int kVectors>() __attribute__((noinline)) {
    const auto product = [&](int64_t first, auto finish) ATTNFUSE_INLINED {
      const int64_t word = first / Format::kDepth;
      multiply<Format, kVectors>({rows.data + word, rows.pitch, 1}, rows_of_strips(tile + word),
                                 keys, min(dims - first, run_length), ahead, finish);
    };
    product(0, [scores, &scale](int64_t key, int v, Floats sum) { scores[key][v] = sum * scale; });
    for (int64_t first = run_length; first < dims; first += run_length) {
      product(first,
              [scores, &scale](int64_t key, int v, Floats sum) { scores[key][v] += sum * scale; });
    }
  });
}

// [query][dim], for the queries of one tile.
struct Sums {
  float* data;
  int64_t pitch;

  float* operator[](int64_t query) const { return data + query * pitch; }
  void clear(int64_t queries) const { __builtin_memset(data, 0, queries * pitch * sizeof(float)); }
};

// sums[query] = decay[query] * sums[query] + the sum over keys of weights[key][query] * rows[key].
// The weights come packed. Each block is summed from zero and then added, which keeps long sums
// accurate.
template <class Format>
void add_weighted_rows(Rows rows, int64_t keys, int64_t dims, const Strip* weights, int64_t queries,
                       const Strip& decay, Sums sums, Prefetcher& ahead) {
  Scalars by_query = {reinterpret_cast<const float*>(weights), 1, kTileWidth};
  constexpr int64_t kWords = words_of<Format>(kBlockKeys);
  alignas(kCacheLine) float copy[Format::kOnMatrixUnit ? kTileWidth * kWords : 1];
  if constexpr (Format::kOnMatrixUnit) {
    by_query = transposed(by_query, queries, words_of<Format>(keys), copy, kWords);
  }
  const float* const decays = reinterpret_cast<const float*>(&decay);
  for_each_chunk(dims, [=, &ahead]<int kVectors>(int64_t dim) __attribute__((noinline)) {
    multiply<Format, kVectors>(by_query, rows.from(0, dim), queries, keys, ahead,
                               [=](int64_t query, int v, Floats sum) {
                                 float* const to = sums[query] + dim + v * kLanes;
                                 store(to, fma(load<Floats>(to), splat(decays[query]), sum));
                               });
  });
}

// The multiply-adds of whole vectors in a tile's two products. It errs on the low side, so that
// prefetches which are spread over them finish early.
template <class Format>
int64_t forward_work(const Call& call, const QueryTile& tile, int64_t keys) {
  const int64_t by_key = call.head_dim * tile.vectors + call.v_head_dim * tile.count / kLanes;
  return max<int64_t>(keys, 0) * by_key / Format::kDepth * 7 / 8;
}

template <class Format>
class TileProducts {
 public:
  static constexpr int64_t kKeys = kBlockKeys;  // at a time

  int64_t max_keys() const { return kKeys; }
  int64_t work(const QueryTile& tile, int64_t keys) const {
    return forward_work<Format>(call_, tile, keys);
  }

  TileProducts(const Call& call, int64_t tiles, Arena& arena)
      : call_(call),
        q_strips_(round_up(words_of<Format>(call.head_dim), kLanes)),
        out_pitch_(round_up(call.v_head_dim, kLanes)),
        k_pitch_(padded_pitch(words_of<Format>(call.head_dim))),
        v_pitch_(padded_pitch(call.v_head_dim)),
        keys_per_prefetch_(ceil_div(kBlockKeys, tiles)),
        q_(arena.take<Strip>(tiles * q_strips_)),
        out_(arena.take<float>(tiles * kTileWidth * out_pitch_)),
        k_copy_(arena.take<float>(kBlockKeys * k_pitch_)),
        v_copy_(arena.take<float>(words_of<Format>(kBlockKeys) * v_pitch_)),
        scores_(arena.take<Strip>(kBlockKeys)) {}

  void start(int64_t t, const QueryTile& tile, float* staging) {
    const int64_t start = call_.sequences[tile.batch].q_start;
    read_tile<Format>(tile, call_.q, start, call_.head_dim, staging, q_ + t * q_strips_);
    sums(t).clear(tile.count);
    queries_ = t * kTileWidth + tile.count;
  }

  // A product reads each key once for each tile, so keys stay where they are if they can. It reads
  // each value once for every few queries, so with many of those a dense, aligned copy pays. The
  // matrix unit reads so fast that this holds for its keys too.
  void load_block(Block block, Block next) {
    constexpr int64_t kMaxQueriesInPlace = 128;
    block_ = block, unfetched_ = next;
    const HeadRows keys = rows_of(call_.k, block);
    const bool is_few = queries_ <= kMaxQueriesInPlace;
    k_ = is_few || !Format::kOnMatrixUnit ? keys.in_place<Format>(block.keys, call_.head_dim, 1)
                                          : Rows{};
    if (!k_.data) {
      keys.read<Format>(block.keys, call_.head_dim, k_copy_, k_pitch_);
      k_ = {k_copy_, k_pitch_};
    }
    const HeadRows values = rows_of(call_.v, block);
    const bool may_stay = Format::kDepth == 1 && is_few && !crowds_cache_sets();
    v_ = may_stay ? values.in_place<Format>(block.keys, call_.v_head_dim, kLanes) : Rows{};
    if (!v_.data) copy_values();
  }

  // Leaves the scores scaled and capped.
  void multiply_keys(int64_t t, const QueryTile& tile, KeyRange keys, Prefetcher& ahead) {
    prefetch_next_block(ahead);
    ahead.spread_over(forward_work<Format>(call_, tile, keys.size()));
    dot_with_tile<Format>(k_.from(keys.begin - block_.keys.begin), keys.size(), call_.head_dim,
                          kMaxRunLength, q_ + t * q_strips_, tile.vectors, call_.scale, scores_,
                          ahead);
    apply_softcap(call_.softcap, scores_, keys.size(), tile.vectors);
  }

  // While `change` runs, the scores are in `strips`, one for each key.
  void as_strips(auto change) { change(); }
  Strip* strips() const { return scores_; }

  // Zeroes the values of the keys that no query of the tile sees, as 0 * NaN would not be 0.
  void zero_hidden_values(const QueryTile& tile, KeyRange keys) {
    copy_values();
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      Ints is_seen = {};
      for (int v = 0; v < tile.vectors; ++v) is_seen |= scores_[key - keys.begin][v] != -kInfinity;
      if (!any(is_seen)) clear_value(key - block_.keys.begin);
    }
    // A packed word may hold the key after the last one too.
    if (keys.end < block_.keys.end) clear_value(keys.end - block_.keys.begin);
  }

  void absorb(OnlineSoftmax& softmax, const QueryTile& tile, KeyRange keys, Strip& decay) {
    if (call_.dropout > 0) return softmax.absorb(scores_, keys.size(), tile.vectors, decay);
    softmax.absorb<Format>(scores_, keys.size(), tile.vectors, decay);
  }

  void multiply_values(int64_t t, const QueryTile& tile, KeyRange keys, const Strip& decay,
                       Prefetcher& ahead) {
    // For dropout's sake, `absorb` left them unpacked.
    if (call_.dropout > 0) pack_strips<Format>(scores_, keys.size(), tile.vectors);
    add_weighted_rows<Format>(v_.from((keys.begin - block_.keys.begin) / Format::kDepth),
                              keys.size(), call_.v_head_dim, scores_, tile.count, decay, sums(t),
                              ahead);
  }

  // Not yet normalised.
  Sums sums(int64_t t) const { return {out_ + t * kTileWidth * out_pitch_, out_pitch_}; }

 private:
  HeadRows rows_of(const View& view, const Block& block) const {
    return {call_, view, block.batch, block.kv_head};
  }

  // Rows that lie a multiple of 4 KiB apart compete for a few sets of L1, so rereading them misses.
  bool crowds_cache_sets() const {
    constexpr int64_t kMinRereadQueries = 24;
    const int64_t stride = call_.v.strides[2];
    return queries_ > kMinRereadQueries && stride > out_pitch_ * 4 && stride % 4096 == 0;
  }

  void copy_values() {
    const HeadRows values = rows_of(call_.v, block_);
    values.read_across<Format>(block_.keys, call_.v_head_dim, v_copy_, v_pitch_);
    v_ = {v_copy_, v_pitch_};
  }

  void clear_value(int64_t n) {
    const uint32_t others = Format::kDepth == 1 ? 0 : n % 2 ? 0xffff : 0xffff0000;
    float* const row = v_copy_ + n / Format::kDepth * v_pitch_;
    for (int64_t dim = 0; dim < out_pitch_; dim += kLanes)
      store(row + dim, load<Words>(row + dim) & others);
  }

  // Each tile asks for its share of the next block, so that reading it never waits for memory.
  void prefetch_next_block(Prefetcher& ahead) {
    const KeyRange range =
        unfetched_.keys & KeyRange{0, unfetched_.keys.begin + keys_per_prefetch_};
    unfetched_.keys.begin = range.end;
    rows_of(call_.k, unfetched_).prefetch_rows(range, call_.head_dim, ahead.soon);
    rows_of(call_.v, unfetched_).prefetch_rows(range, call_.v_head_dim, ahead.soon);
  }

  const Call& call_;
  const int64_t q_strips_, out_pitch_, k_pitch_, v_pitch_, keys_per_prefetch_;
  Strip* const q_;                       // [tile][dim]
  float* const out_;                     // [query][dim]
  float *const k_copy_, *const v_copy_;  // [key][dim]
  Strip* const scores_;                  // [key]
  int64_t queries_ = 0;
  Block block_ = {}, unfetched_ = {};
  Rows k_ = {}, v_ = {};  // the block, in place or copied
};

}  // namespace
}  // namespace attnfuse
