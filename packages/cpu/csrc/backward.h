// The backward pass, in one sweep. A task owns some tiles of queries, and their gradient. For each
// block of keys it recomputes the probabilities p from forward's `lse`, and then
//
//   grad_p     = grad_out . v
//   grad_logit = p * (grad_p - delta), where delta = (the sum over keys of p * grad_p) - grad_lse
//   grad_q += grad_logit * k,  grad_k += grad_logit * q,  grad_v += p * grad_out
//
// Several tasks add to the gradient of one key, so they take turns at it (turns.h).
//
// The sum in delta equals out . grad_out, which needs no keys. But `lse` and `out` were rounded.
// Where that would show, a tile "recounts": it redoes the softmax and that sum from its keys. It
// can't if `gradients.partial` is set, since the call then holds only some of each query's keys.
#pragma once

#include "dropout.h"
#include "key_gradients.h"
#include "online_softmax.h"
#include "scores.h"
#include "tile_products.h"
#include "turns.h"
#include "work.h"

namespace attnfuse {
namespace {

constexpr int64_t kMaxBackwardQueries = 256;
// The larger `lse` is, the more its rounding changes exp(logit - lse), so past this a tile
// recounts. At worst, under a bias of finfo.min, lse = peak + log(total) rounds to the peak alone.
constexpr float kMaxTrustedLse = 64;
// A key's gradient is a sum over the queries of its KV head. With this few of them, their rounding
// errors do not average out. So they always recount, and sum their dot products in shorter runs.
constexpr int64_t kFewQueries = 16, kShortRunLength = 8;

struct BackwardJob {
  BackwardJob(const Call& call, const Gradients& gradients, const Pool& pool)
      : call(call),
        gradients(gradients),
        survey(call, pool),
        work(call, pool, kMaxBackwardQueries),
        few(!gradients.partial && call.max_q_len * call.q_heads <= kFewQueries * call.kv_heads),
        run_length(few ? kShortRunLength : kMaxRunLength),
        trains_bias(any_bias_gradient()),
        // A task waits for the previous one of its KV head, which adds to the same keys. But any
        // two tasks may add to one broadcast bias, so with a bias's gradient all form one chain.
        turns(work.tasks(), trains_bias ? 1 : work.heads) {}

  bool any_bias_gradient() const {
    for (int n = 0; n < call.bias_count; ++n) {
      if (gradients.biases[n].data) return true;
    }
    return false;
  }

  const Call& call;
  const Gradients& gradients;
  const Survey survey;
  const Work work;
  const bool few;
  const int64_t run_length;
  const bool trains_bias;
  const Turns turns;
};

template <class Format>
class BackwardTask {
 public:
  BackwardTask(const BackwardJob& job, Arena& arena)
      : job_(job),
        call_(job.call),
        capacity_(job.work.tiles_per_task),
        q_strips_(round_up(words_of<Format>(call_.head_dim), kLanes)),
        grad_q_strips_(round_up(call_.head_dim, kLanes)),
        out_strips_(round_up(words_of<Format>(call_.v_head_dim), kLanes)),
        k_pitch_(padded_pitch(words_of<Format>(call_.head_dim))),
        across_pitch_(padded_pitch(call_.head_dim)),
        v_pitch_(padded_pitch(words_of<Format>(call_.v_head_dim))),
        tiles_(arena.take<QueryTile>(capacity_)),
        states_(arena.take<TileState>(capacity_)),
        q_(arena.take<Strip>(capacity_ * q_strips_)),
        grad_q_(arena.take<Strip>(capacity_ * grad_q_strips_)),
        grad_out_(arena.take<Strip>(capacity_ * out_strips_)),
        out_(arena.take<Strip>(out_strips_)),
        k_(arena.take<float>(kBlockKeys * k_pitch_)),
        k_across_(Format::kDepth > 1
                      ? arena.take<float>(words_of<Format>(kBlockKeys) * across_pitch_)
                      : k_),
        v_(arena.take<float>(kBlockKeys * v_pitch_)),
        scores_(arena.take<Strip>(kBlockKeys)),
        grad_p_(arena.take<Strip>(kBlockKeys)),
        slope_(arena.take<Strip>(kBlockKeys)),
        kept_(arena.take<Strip>(kBlockKeys)),
        grad_logits_(arena.take<Strip>((job.trains_bias ? capacity_ : 1) * kBlockKeys)),
        staging_(arena.take<float>(staging_size(call_, kBlockKeys))),
        grad_k_(call_.head_dim, capacity_, arena),
        grad_v_(call_.v_head_dim, capacity_, arena) {}

  void run(int64_t task) {
    share_ = job_.work.assign(job_.work.rank_by_rank(task), tiles_);
    q_start_ = call_.sequences[share_.batch].q_start;
    for (int64_t t = 0; t < share_.tiles; ++t) start(t);
    recount_coarse_tiles();
    for_each_block([&](KeyRange block) {
      if (!select_keys(block)) return;
      load_block(block);
      for (int64_t t = 0; t < share_.tiles; ++t) differentiate(t, block);
      sum_over_queries(block);
      job_.turns.take(task, block.end, [&] { add_shared_gradients(block); });
    });
    for (int64_t t = 0; t < share_.tiles; ++t) finish(t);
    job_.turns.finish(task);
  }

 private:
  struct TileState {
    // These two start from forward's `lse` and `out`. A recount replaces them.
    OnlineSoftmax softmax;
    Strip delta;  // as at the top of this file
    // A recount in progress: its softmax, and its sum of exp(logit - peak) * grad_p.
    OnlineSoftmax recounted;
    Strip weighted_grad_p;

    Strip grad_lse, grad_alibi;
    bool coarse;     // whether it must recount before it differentiates
    int64_t blocks;  // how many blocks of keys the tile works on
    KeyRange keys;   // of the current block; empty if the tile skips it
  };

  template <class Visit>
  void for_each_block(Visit visit) const {
    const KeyRange keys = share_.keys;
    for (int64_t key = keys.begin; key < keys.end; key = round_up(key + 1, kBlockKeys)) {
      visit(keys.block_at(key));
    }
  }

  void start(int64_t t) {
    const QueryTile& tile = tiles_[t];
    const Gradients& gradients = job_.gradients;
    Strip* grad_out = grad_out_ + t * out_strips_;
    read_tile<Format>(tile, call_.q, q_start_, call_.head_dim, staging_, q_ + t * q_strips_);
    read_tile<Format>(tile, gradients.out, q_start_, call_.v_head_dim, staging_, grad_out);
    read_tile<Format>(tile, call_.out, q_start_, call_.v_head_dim, staging_, out_);
    grad_k_.read_rows(t, tile, call_.q, q_start_);
    grad_v_.read_rows(t, tile, gradients.out, q_start_);
    __builtin_memset(grad_q(t), 0, grad_q_strips_ * sizeof(Strip));

    TileState& state = states_[t] = {};
    // If one key has all the weight, `out` is its value and grad_p - delta must be exactly 0. So
    // this dot product is summed in the same order as those of `grad_p_`.
    multiply_lanes<Format>(out_, grad_out, call_.v_head_dim, state.delta);
    if (gradients.lse.data) tile.read_each(gradients.lse, state.grad_lse, q_start_);
    tile.read_each(call_.lse, state.softmax.peak, q_start_);
    Ints coarse = {};
    for (int v = 0; v < kTileVectors; ++v) {
      state.softmax.total[v] = splat(1);
      state.grad_lse[v] = state.softmax.peak[v] == -kInfinity ? 0 : state.grad_lse[v];
      state.delta[v] -= state.grad_lse[v];
      coarse |= abs(state.softmax.shift(v)) > kMaxTrustedLse;
    }
    state.coarse = job_.few || (!gradients.partial && any(coarse));
    state.recounted.start(tile, call_.sinks);
  }

  // An extra pass over the keys, for the tiles that must recount. It also sets every tile's
  // `blocks`.
  void recount_coarse_tiles() {
    for_each_block([&](KeyRange block) {
      select_keys(block);
      bool loaded = false;
      for (int64_t t = 0; t < share_.tiles; ++t) {
        states_[t].blocks += !states_[t].keys.empty();
        if (states_[t].keys.empty() || !states_[t].coarse) continue;
        if (!loaded) load_block(block);
        loaded = true;
        compute_block(t, block);
        recount_block(t);
      }
    });
    for (int64_t t = 0; t < share_.tiles; ++t) {
      if (states_[t].coarse) adopt_recount(t);
    }
  }

  // Adds the block that `compute_block` has just computed to the tile's recount.
  void recount_block(int64_t t) {
    TileState& state = states_[t];
    const int64_t count = state.keys.size();
    Strip *weights = grad_logits(t), decay;
    __builtin_memcpy(weights, scores_, count * sizeof(Strip));
    state.recounted.absorb(weights, count, decay);
    for (int v = 0; v < kTileVectors; ++v) {
      Floats sums[4] = {};
      for (int64_t key = 0; key < count; ++key) {
        const Floats grad_p = plain() ? grad_p_[key][v] : grad_p_[key][v] * kept_[key][v];
        sums[key % 4] = fma(weights[key][v], grad_p, sums[key % 4]);
      }
      const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      state.weighted_grad_p[v] = fma(state.weighted_grad_p[v], decay[v], sum);
    }
  }

  void adopt_recount(int64_t t) {
    TileState& state = states_[t];
    state.softmax = state.recounted;
    for (int v = 0; v < kTileVectors; ++v) {
      state.delta[v] =
          state.weighted_grad_p[v] * state.softmax.inverse_total(v) - state.grad_lse[v];
    }
  }

  // Sets each tile's keys for the block, and returns whether any tile has some.
  bool select_keys(KeyRange block) {
    bool found = false;
    for (int64_t t = 0; t < share_.tiles; ++t) {
      const KeyRange seen = tiles_[t].keys_in(block);
      const Visibility visibility = job_.survey.visibility(tiles_[t], seen);
      const bool needed =
          visibility == Visibility::kVisible ||
          (visibility == Visibility::kFaint && states_[t].softmax.needs_faint_keys(tiles_[t]));
      states_[t].keys = needed ? seen : KeyRange{block.begin, block.begin};
      found |= needed;
    }
    return found;
  }

  void load_block(KeyRange block) {
    const HeadRows keys = rows_of(call_.k), values = rows_of(call_.v);
    keys.read<Format>(block, call_.head_dim, k_, k_pitch_);
    if (k_across_ != k_) keys.read_across<Format>(block, call_.head_dim, k_across_, across_pitch_);
    values.read<Format>(block, call_.v_head_dim, v_, v_pitch_);
  }

  HeadRows rows_of(const View& view) const { return {call_, view, share_.batch, share_.kv_head}; }

  ScoreBlock block_of(int64_t t, Strip* data) const {
    return {call_, job_.survey, tiles_[t], states_[t].keys, data, staging_};
  }

  // Whether `slope_` and `kept_` would be all ones, and so are not computed.
  bool plain() const { return call_.softcap == 0 && call_.reset_after < 0 && call_.dropout == 0; }

  // Queues prefetches of the next block's keys and values, and of this block's rows of their
  // gradients. Each tile takes an equal part, to spread them over the block's work.
  void ask_for_next_block(int64_t t, KeyRange block) {
    const int64_t each = ceil_div(kBlockKeys, share_.tiles), first = block.begin + t * each;
    const KeyRange now = block & KeyRange{first, first + each};
    const KeyRange next = share_.keys & KeyRange{first + kBlockKeys, first + kBlockKeys + each};
    rows_of(job_.gradients.k).ask_for(now, call_.head_dim, ahead_);
    rows_of(job_.gradients.v).ask_for(now, call_.v_head_dim, ahead_);
    rows_of(call_.k).ask_for(next, call_.head_dim, ahead_);
    rows_of(call_.v).ask_for(next, call_.v_head_dim, ahead_);
  }

  // Fills `scores_` with logits and `grad_p_` with the gradient of the probabilities.
  void compute_block(int64_t t, KeyRange block) {
    const ScoreBlock scores = block_of(t, scores_);
    const int64_t first = scores.keys.begin - block.begin, count = scores.keys.size();
    ahead_.clear();
    scores.ask_for_terms(ahead_);
    ask_for_next_block(t, block);
    dot_with_tile<Format>(k_ + first * k_pitch_, k_pitch_, count, call_.head_dim, job_.run_length,
                          q_ + t * q_strips_, call_.scale, scores_, ahead_);
    apply_softcap(call_.softcap, scores_, count);
    if (!plain()) prepare_factors(t);
    scores.add_biases_and_hide();
    dot_with_tile<Format>(v_ + first * v_pitch_, v_pitch_, count, call_.v_head_dim, job_.run_length,
                          grad_out_ + t * out_strips_, 1, grad_p_, ahead_);
  }

  // Adds the block's part to the tile's gradients of q and of the ALiBi slopes. What `grad_k_` and
  // `grad_v_` need is left in their `weights`, for `sum_over_queries`.
  void differentiate(int64_t t, KeyRange block) {
    const KeyRange keys = states_[t].keys;
    const int64_t first = keys.begin - block.begin, count = keys.size();
    grad_k_.weights(t).clear_outside({first, first + count}, block.size());
    grad_v_.weights(t).clear_outside({first, first + count}, block.size());
    if (count == 0) return;

    compute_block(t, block);
    // If this is the tile's only block, a recount needs no extra pass. It also helps most here:
    // with few keys the probabilities are large, and so is the effect of an error in them.
    if (states_[t].blocks == 1 && !states_[t].coarse && !job_.gradients.partial) {
      recount_block(t);
      adopt_recount(t);
    }
    if (plain()) {
      through_softmax<true>(t, first);
    } else {
      through_softmax<false>(t, first);
    }
    if (job_.gradients.alibi.data) add_alibi_gradient(t);

    Strip undecayed;
    fill(undecayed, 1);
    pack_strips<Format>(grad_p_, count);
    add_weighted_rows<Format>(k_across_ + first / Format::kDepth * across_pitch_, across_pitch_,
                              count, call_.head_dim, grad_p_, undecayed, grad_q(t), ahead_);
  }

  // `slope_` is the derivative of each logit by its scaled product, and `kept_` dropout's factor.
  void prepare_factors(int64_t t) {
    const KeyRange keys = states_[t].keys;
    const float inverse_cap = call_.softcap == 0 ? 0 : 1 / call_.softcap;
    const Floats boost = splat(1 / (1 - call_.dropout));
    for (int64_t key = 0; key < keys.size(); ++key) {
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats tanh = scores_[key][v] * inverse_cap;
        slope_[key][v] = 1 - tanh * tanh;
        kept_[key][v] = boost;
      }
    }
    block_of(t, slope_).reset();
    if (call_.dropout > 0) drop(call_, tiles_[t], keys, kept_);
  }

  Strip* grad_q(int64_t t) const { return grad_q_ + t * grad_q_strips_; }
  Strip* grad_logits(int64_t t) const {
    return grad_logits_ + (job_.trains_bias ? t : 0) * kBlockKeys;
  }

  // Turns `grad_p_` into the gradient of the scaled products.
  template <bool kPlain>
  void through_softmax(int64_t t, int64_t first) {
    const TileState& state = states_[t];
    const auto k_weights = grad_k_.weights(t), v_weights = grad_v_.weights(t);
    const Strip *const logits = scores_, *const kept = kept_, *const slope = slope_;
    Strip *const grad = grad_p_, *const grad_logit = grad_logits(t);
    const int64_t count = state.keys.size();
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats shift = state.softmax.shift(v), inverse = state.softmax.inverse_total(v);
      const Floats delta = state.delta[v];
      _Pragma("GCC unroll 2") for (int64_t key = 0; key < count; ++key) {
        Floats weight[] = {logits[key][v] - shift};
        Format::exponentiate(weight);
        const Floats p = weight[0] * inverse;
        Floats x = p * ((kPlain ? grad[key][v] : grad[key][v] * kept[key][v]) - delta);
        grad_logit[key][v] = x;
        if (!kPlain) x *= slope[key][v];
        grad[key][v] = x;
        k_weights.set(first + key, v, x);
        v_weights.set(first + key, v, kPlain ? p : p * kept[key][v]);
      }
    }
  }

  void add_alibi_gradient(int64_t t) {
    TileState& state = states_[t];
    for (int64_t n = 0; n < state.keys.size(); ++n) {
      for (int v = 0; v < kTileVectors; ++v) {
        state.grad_alibi[v] -= grad_logits(t)[n][v] * tiles_[t].distance(v, state.keys.begin + n);
      }
    }
  }

  // Computes the block's gradients of k and v. Near a causal or window edge, many tiles see only
  // some of the block, so each quarter of it is summed over just the tiles that see that quarter.
  void sum_over_queries(KeyRange block) {
    constexpr int64_t kPartKeys = kBlockKeys / 4;
    const auto tiles_seeing = [&](KeyRange keys) {
      KeyRange tiles = {0, 0};
      for (int64_t t = share_.tiles - 1; t >= 0; --t) {
        if (!(states_[t].keys & keys).empty()) tiles = {t, max(tiles.end, t + 1)};
      }
      return tiles;
    };
    for (int64_t key = block.begin; key < block.end; key += kPartKeys) {
      const KeyRange part = block & KeyRange{key, key + kPartKeys}, tiles = tiles_seeing(part);
      const KeyRange within = {part.begin - block.begin, part.end - block.begin};
      grad_k_.sum(within, tiles.begin, tiles.end);
      grad_v_.sum(within, tiles.begin, tiles.end);
    }
  }

  void add_shared_gradients(KeyRange block) {
    grad_k_.add_to(rows_of(job_.gradients.k), block, call_.scale);
    grad_v_.add_to(rows_of(job_.gradients.v), block, 1);
    for (int64_t t = 0; t < share_.tiles && job_.trains_bias; ++t) {
      const KeyRange keys = states_[t].keys;
      for (int n = call_.bias_count - 1; n >= 0 && !keys.empty(); --n) {
        if (const View& bias = job_.gradients.biases[n]; bias.data) {
          tiles_[t].add_transposed(grad_logits(t), keys.begin, keys.size(), staging_, bias);
        }
        if (n == call_.reset_after) block_of(t, grad_logits(t)).reset();
      }
    }
  }

  void finish(int64_t t) {
    const QueryTile& tile = tiles_[t];
    const TileState& state = states_[t];
    const Gradients& gradients = job_.gradients;
    tile.write_transposed(grad_q(t), call_.scale, call_.head_dim, staging_, gradients.q, q_start_);
    if (gradients.alibi.data) tile.write_each(state.grad_alibi, gradients.alibi, 0);
    if (!gradients.sinks.data) return;
    Strip sinks;
    tile.read_each(call_.sinks, sinks);
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats weight = exp_nonpositive(sinks[v] - state.softmax.shift(v));
      sinks[v] = -weight * state.softmax.inverse_total(v) * state.delta[v];
    }
    tile.write_each(sinks, gradients.sinks, 0);
  }

  const BackwardJob& job_;
  const Call& call_;
  const int64_t capacity_, q_strips_, grad_q_strips_, out_strips_, k_pitch_, across_pitch_,
      v_pitch_;
  QueryTile* const tiles_;
  TileState* const states_;
  Strip *const q_, *const grad_q_, *const grad_out_;  // [tile][dim]
  Strip* const out_;                                  // [dim]
  // [key][dim]. Scores sum k over its dims, and grad_q sums it over its keys. A format that packs
  // pairs needs a copy for each: `k_` and `k_across_`. In float32 they are the same memory.
  float *const k_, *const k_across_, *const v_;
  Strip *const scores_, *const grad_p_, *const slope_, *const kept_;  // [key]
  // [tile][key] if a bias has a gradient, which must wait for the task's turn. Otherwise [key].
  Strip* const grad_logits_;
  float* const staging_;
  KeyGradient<Format> grad_k_, grad_v_;
  Prefetcher ahead_;
  Share share_ = {};
  int64_t q_start_ = 0;
};

template <class Format>
void backward(const Call& call, const Gradients& gradients, const Pool& pool) {
  if (Work::is_empty(call)) return;
  const BackwardJob job(call, gradients, pool);
  run_tasks<BackwardTask<Format>, &BackwardTask<Format>::run>(pool, job.work.tasks(), job);
}

}  // namespace
}  // namespace attnfuse
