// The backward pass, in one sweep. A task owns some tiles of queries, and their gradient. For each
// block of keys it recomputes the probabilities p from forward's `lse`, and then
//
//   grad_p     = grad_out . v
//   grad_logit = p * (grad_p - delta), with delta as in row_totals.h
//   grad_q += grad_logit * k,  grad_k += grad_logit * q,  grad_v += p * grad_out
//
// Several tasks add to the gradient of one key, so they take turns at it (turns.h).
#pragma once

#include "../tiles/dropout.h"
#include "../tiles/interpreter.h"
#include "../tiles/negligible.h"
#include "../tiles/scores.h"
#include "../tiles/tile_products.h"
#include "backward_job.h"
#include "key_gradients.h"
#include "row_totals.h"

namespace attnfuse {
namespace {

template <class Format>
class BackwardTask {
 public:
  BackwardTask(const BackwardJob& job, Arena& arena)
      : job_(job),
        call_(job.call),
        capacity_(job.work.tiles_per_task),
        q_strips_(round_up(words_of<Format>(call_.head_dim), kLanes)),
        grad_q_pitch_(round_up(call_.head_dim, kLanes)),
        out_strips_(round_up(words_of<Format>(call_.v_head_dim), kLanes)),
        k_pitch_(padded_pitch(words_of<Format>(call_.head_dim))),
        across_pitch_(padded_pitch(call_.head_dim)),
        v_pitch_(padded_pitch(words_of<Format>(call_.v_head_dim))),
        tiles_(arena.take<QueryTile>(capacity_)),
        states_(arena.take<TileState>(capacity_)),
        q_(arena.take<Strip>(capacity_ * q_strips_)),
        grad_q_(arena.take<float>(capacity_ * kTileWidth * grad_q_pitch_)),
        grad_out_(arena.take<Strip>(capacity_ * out_strips_)),
        out_(arena.take<Strip>(out_strips_)),
        k_(arena.take<float>(kBlockKeys * k_pitch_)),
        k_across_(arena.take<float>(words_of<Format>(kBlockKeys) * across_pitch_)),
        v_(arena.take<float>(kBlockKeys * v_pitch_)),
        scores_(arena.take<Strip>(kBlockKeys)),
        grad_p_(arena.take<Strip>(kBlockKeys)),
        slope_(arena.take<Strip>(kBlockKeys)),
        kept_(arena.take<Strip>(kBlockKeys)),
        grad_logits_(arena.take<Strip>((job.trains_bias ? capacity_ : 1) * kBlockKeys)),
        staging_(arena.take<float>(staging_size(call_, kBlockKeys))),
        negligible_(call_, job.summary, tiles_, staging_),
        score_mod_(call_, kBlockKeys, arena),
        grad_k_(call_.head_dim, capacity_, arena),
        grad_v_(call_.v_head_dim, capacity_, arena) {}

  void run(int64_t task, bool has_next) {
    job_.with_source_sums(task, [&](int64_t copy) { sums_copy_ = copy, sweep(task, has_next); });
  }

 private:
  void sweep(int64_t task, bool has_next) {
    const Work::Place place = job_.work.rank_by_rank(task);
    share_ = job_.work.assign(place, tiles_);
    negligible_.start(share_);
    is_alone_ = place.ranks == 1;
    q_start_ = call_.sequences[share_.batch].q_start;
    for (int64_t t = 0; t < share_.tiles; ++t) start(t);
    if (share_.tiles) look_ahead(place, has_next ? task + 1 : -1);
    count_blocks();
    find_deltas();

    // The first task of a KV head writes its gradients, and the others add to them.
    const Gradients& gradients = job_.gradients;
    const View &k = is_alone_ ? gradients.k : gradients.k_sum,
               &v = is_alone_ ? gradients.v : gradients.v_sum;
    const bool is_first = place.rank == 0;
    Turn turn = job_.turn_of(task, place);
    int64_t written = 0;
    for_each_block([&](KeyRange block) {
      if (!select_keys(block)) return;
      load_block(block);
      for (int64_t t = 0; t < share_.tiles; ++t) differentiate(t, block);
      sum_over_queries(block);
      if (is_first) {
        clear_keys(k, v, {written, block.begin});
        grad_k_.write_to(rows_of(k), block, call_.scale);
        grad_v_.write_to(rows_of(v), block, 1);
        written = block.end;
      }
      turn.take(block.end, [&] {
        if (!is_first) {
          grad_k_.add_to(rows_of(k), block, call_.scale);
          grad_v_.add_to(rows_of(v), block, 1);
        }
        if (job_.trains_bias) add_bias_gradients();
      });
    });
    const int64_t length = call_.sequences[share_.batch].kv_len;
    if (is_first) clear_keys(k, v, {written, length});
    if (!is_alone_ && place.rank == place.ranks - 1 && gradients.k.dtype != DType::kFloat32) {
      turn.take(kUnbounded, [&] {
        grad_k_.round(rows_of(k), rows_of(gradients.k), length);
        grad_v_.round(rows_of(v), rows_of(gradients.v), length);
      });
    }
    turn.leave();
    for (int64_t t = 0; t < share_.tiles; ++t) finish(t);
  }

  // Where a tile's softmax and delta come from. The last two recompute them.
  enum Source { kForward, kExtraPass, kOnlyBlock };

  struct TileState {
    RowTotals totals;
    Strip grad_alibi;
    Source source;
    int64_t blocks;  // how many blocks of keys the tile works on
    KeyRange keys;   // of the current block; empty if the tile skips it
  };

  template <class Visit>
  void for_each_block(Visit visit) const {
    const KeyRange keys = share_.keys;
    KeyRange block = keys.empty() ? keys : share_.block_from(keys.begin, keys);
    for (; !block.empty(); block = share_.block_after(block, keys)) visit(block);
  }

  void start(int64_t t) {
    const QueryTile& tile = tiles_[t];
    const Gradients& gradients = job_.gradients;
    read_tile<Format>(tile, call_.q, q_start_, call_.head_dim, staging_, q_ + t * q_strips_);
    read_tile<Format>(tile, gradients.out, q_start_, call_.v_head_dim, staging_, grad_out(t));
    grad_k_.read_rows(t, tile, call_.q, q_start_);
    grad_v_.read_rows(t, tile, gradients.out, q_start_);
    grad_q(t).clear(tile.count);

    TileState& state = states_[t];
    state.totals.start(call_, gradients, tile);
    // A call that holds only some of each query's keys can't recompute.
    const bool recomputes = job_.few || (!gradients.partial && state.totals.is_lse_coarse());
    state.source = recomputes ? kExtraPass : kForward;
    state.blocks = 0;
    fill(state.grad_alibi, 0);
  }

  void look_ahead(Work::Place place, int64_t next_task) {
    ahead_.later.clear();
    job_.prefetch_later(place, next_task, ahead_.later);
    const int64_t work = share_.tiles * forward_work<Format>(call_, tiles_[0], share_.keys.size());
    ahead_.later.spread_over(call_.right == 0 ? work : 2 * work);
  }

  void count_blocks() {
    for_each_block([&](KeyRange block) {
      select_keys(block);
      for (int64_t t = 0; t < share_.tiles; ++t) states_[t].blocks += !states_[t].keys.empty();
    });
    // With one block, recomputing needs no extra pass. It also helps most there: with few keys the
    // probabilities are large, and so is the effect of an error in them.
    for (int64_t t = 0; t < share_.tiles; ++t) {
      if (states_[t].blocks == 1 && !job_.gradients.partial) states_[t].source = kOnlyBlock;
    }
  }

  void find_deltas() {
    bool needs_pass = false;
    for (int64_t t = 0; t < share_.tiles; ++t) {
      if (states_[t].source == kForward) take_delta_from_forward(t);
      needs_pass |= states_[t].source == kExtraPass;
    }
    if (!needs_pass) return;
    for_each_block([&](KeyRange block) {
      select_keys(block);
      bool loaded = false;
      for (int64_t t = 0; t < share_.tiles; ++t) {
        if (states_[t].keys.empty() || states_[t].source != kExtraPass) continue;
        if (!loaded) load_block(block);
        loaded = true;
        compute_block(t, block);
        recompute_totals(t);
      }
    });
    for (int64_t t = 0; t < share_.tiles; ++t) {
      if (states_[t].source == kExtraPass) states_[t].totals.adopt_recomputed();
    }
  }

  void take_delta_from_forward(int64_t t) {
    read_tile<Format>(tiles_[t], call_.out, q_start_, call_.v_head_dim, staging_, out_);
    states_[t].totals.template take_delta_from<Format>(out_, grad_out(t), call_.v_head_dim);
  }

  void recompute_totals(int64_t t) {
    states_[t].totals.recompute(scores_, grad_p_, plain() ? nullptr : kept_,
                                states_[t].keys.size());
  }

  // Sets each tile's keys for the block, and returns whether any tile has some.
  bool select_keys(KeyRange block) {
    bool found = false;
    for (int64_t t = 0; t < share_.tiles; ++t) {
      const KeyRange seen = tiles_[t].keys_in(block);
      const Visibility visibility = job_.summary.visibility(tiles_[t], seen);
      const bool needed = visibility == Visibility::kVisible ||
                          (visibility == Visibility::kNegligible &&
                           negligible_.are_needed(t, seen, block, states_[t].totals.softmax));
      states_[t].keys = needed ? seen : KeyRange{block.begin, block.begin};
      found |= needed;
    }
    return found;
  }

  void load_block(KeyRange block) {
    const HeadRows keys = rows_of(call_.k), values = rows_of(call_.v);
    keys.read<Format>(block, call_.head_dim, k_, k_pitch_);
    values.read<Format>(block, call_.v_head_dim, v_, v_pitch_);

    // A hidden key has a weight of 0, which would not keep a NaN in it out of grad_q.
    const bool has_bad_key =
        may_hide(call_) && has_non_finite<Format>(k_, block.size(), k_pitch_, call_.head_dim);
    k_for_grad_q_ = Format::kDepth > 1 || has_bad_key ? k_across_ : k_;
    if (k_for_grad_q_ == k_) return;
    keys.read_across<Format>(block, call_.head_dim, k_across_, across_pitch_);
    if (has_bad_key)
      zero_non_finite<Format>(k_across_, block.size(), across_pitch_, call_.head_dim);
  }

  void clear_keys(const View& k, const View& v, KeyRange keys) const {
    grad_k_.clear(rows_of(k), keys);
    grad_v_.clear(rows_of(v), keys);
  }

  HeadRows rows_of(const View& view) const { return {call_, view, share_.batch, share_.kv_head}; }

  ScoreBlock block_of(int64_t t, Strip* data) const {
    return {call_, job_.summary, tiles_[t], states_[t].keys, data, staging_};
  }

  // Whether `slope_` and `kept_` would be all ones, and so are not computed.
  bool plain() const {
    return call_.softcap == 0 && call_.reset_after < 0 && call_.dropout == 0 &&
           !call_.score_mod.main;
  }

  // Fills `scores_` with logits and `grad_p_` with the gradient of the probabilities.
  void compute_block(int64_t t, KeyRange block) {
    const ScoreBlock scores = block_of(t, scores_);
    const int64_t first = scores.keys.begin - block.begin, count = scores.keys.size();
    ahead_.soon.clear();
    scores.prefetch_terms(ahead_);
    job_.prefetch_soon(share_, is_alone_, t, block, ahead_.soon);
    ahead_.spread_over(forward_work<Format>(call_, tiles_[t], count) * 3 / 2);
    const int vectors = tiles_[t].vectors;
    dot_with_tile<Format>(Rows{k_, k_pitch_}.from(first), count, call_.head_dim, job_.run_length,
                          q_ + t * q_strips_, vectors, call_.scale, scores_, ahead_);
    apply_softcap(call_.softcap, scores_, count, vectors);
    if (!plain()) prepare_factors(t);
    dot_with_tile<Format>(Rows{v_, v_pitch_}.from(first), count, call_.v_head_dim, job_.run_length,
                          grad_out(t), vectors, 1, grad_p_, ahead_);
    if (!scores.is_biased_or_hidden()) return;
    score_mod_.modify(scores, slope_);
    scores.add_biases_and_hide();
    // Products with a hidden key or its value may be NaN.
    scores.zero_where_hidden(grad_p_);
    if (!plain()) scores.zero_where_hidden(slope_);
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
    if (states_[t].source == kOnlyBlock) {
      recompute_totals(t);
      states_[t].totals.adopt_recomputed();
      plain() ? through_softmax<true, true>(t, first) : through_softmax<false, true>(t, first);
    } else {
      plain() ? through_softmax<true, false>(t, first) : through_softmax<false, false>(t, first);
    }
    if (job_.gradients.alibi.data) add_alibi_gradient(t);
    if (job_.gradients.source_sum_copies) {
      score_mod_.differentiate(block_of(t, grad_logits(t)), job_.gradients.source_sums, sums_copy_);
    }

    Strip undecayed;
    fill(undecayed, 1);
    pack_strips<Format>(grad_p_, count, tiles_[t].vectors);
    add_weighted_rows<Format>(Rows{k_for_grad_q_, across_pitch_}.from(first / Format::kDepth),
                              count, call_.head_dim, grad_p_, tiles_[t].count, undecayed, grad_q(t),
                              ahead_);
  }

  // `slope_` is the derivative of each logit by its scaled product, and `kept_` dropout's factor.
  void prepare_factors(int64_t t) {
    const KeyRange keys = states_[t].keys;
    const float inverse_cap = call_.softcap == 0 ? 0 : 1 / call_.softcap;
    const Floats boost = splat(1 / (1 - call_.dropout));
    for (int64_t key = 0; key < keys.size(); ++key) {
      for (int v = 0; v < tiles_[t].vectors; ++v) {
        const Floats tanh = scores_[key][v] * inverse_cap;
        slope_[key][v] = 1 - tanh * tanh;
        kept_[key][v] = boost;
      }
    }
    block_of(t, slope_).reset();
    if (call_.dropout > 0) drop(call_, tiles_[t], keys, kept_);
  }

  Sums grad_q(int64_t t) const { return {grad_q_ + t * kTileWidth * grad_q_pitch_, grad_q_pitch_}; }
  Strip* grad_out(int64_t t) const { return grad_out_ + t * out_strips_; }
  Strip* grad_logits(int64_t t) const {
    return grad_logits_ + (job_.trains_bias ? t : 0) * kBlockKeys;
  }

  // Turns `grad_p_` into the gradient of the scaled products.
  template <bool kPlain, bool kIsExponentiated>
  void through_softmax(int64_t t, int64_t first) {
    const TileState& state = states_[t];
    const auto k_weights = grad_k_.weights(t), v_weights = grad_v_.weights(t);
    const Strip *const logits = scores_, *const kept = kept_, *const slope = slope_;
    Strip *const grad = grad_p_, *const grad_logit = grad_logits(t);
    const int64_t count = state.keys.size();
    const bool keeps_grad_logits =
        job_.trains_bias || job_.gradients.alibi.data || job_.gradients.source_sum_copies;
    for (int v = 0; v < tiles_[t].vectors; ++v) {
      const Floats shift = state.totals.softmax.shift(v),
                   inverse = state.totals.softmax.inverse_total(v);
      const Floats delta = state.totals.delta[v];
      _Pragma("GCC unroll 2") for (int64_t key = 0; key < count; ++key) {
        Floats weight[] = {kIsExponentiated ? logits[key][v] : logits[key][v] - shift};
        if (!kIsExponentiated) Format::exponentiate(weight);
        const Floats p = weight[0] * inverse;
        Floats x = p * ((kPlain ? grad[key][v] : grad[key][v] * kept[key][v]) - delta);
        if (keeps_grad_logits) grad_logit[key][v] = x;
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
      for (int v = 0; v < tiles_[t].vectors; ++v) {
        state.grad_alibi[v] -= grad_logits(t)[n][v] * tiles_[t].distance(v, state.keys.begin + n);
      }
    }
  }

  // Computes the block's gradients of k and v. Near a causal or window edge, many tiles see only
  // some of the block, so each part of it is summed over just the tiles that see that part.
  void sum_over_queries(KeyRange block) {
    constexpr int64_t kPartKeys = Format::kOnMatrixUnit ? 2 * kLanes : kBlockKeys / 4;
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
      const int64_t queries =
          tiles.empty() ? 0 : (tiles.size() - 1) * kTileWidth + tiles_[tiles.end - 1].count;
      grad_k_.sum(within, tiles.begin, queries, ahead_);
      grad_v_.sum(within, tiles.begin, queries, ahead_);
    }
  }

  void add_bias_gradients() {
    for (int64_t t = 0; t < share_.tiles; ++t) {
      const KeyRange keys = states_[t].keys;
      for (int n = call_.bias_count - 1; n >= 0 && !keys.empty(); --n) {
        if (const View& bias = job_.gradients.biases[n]; bias.data) {
          const int64_t start = bias.strides[3] ? 0 : q_start_;
          tiles_[t].add_transposed(grad_logits(t), keys.begin, keys.size(), staging_, bias, start);
        }
        if (n == call_.reset_after) block_of(t, grad_logits(t)).reset();
      }
    }
  }

  void finish(int64_t t) {
    const QueryTile& tile = tiles_[t];
    const TileState& state = states_[t];
    const Gradients& gradients = job_.gradients;
    for (int lane = 0; lane < tile.count; ++lane) {
      write_row(gradients.q, grad_q(t)[lane], call_.scale, call_.head_dim,
                tile.row(gradients.q, lane, q_start_));
    }
    if (gradients.alibi.data) tile.write_each(state.grad_alibi, gradients.alibi, q_start_);
    if (!gradients.sinks.data) return;
    Strip sinks;
    tile.read_each(call_.sinks, sinks);
    state.totals.differentiate_sinks(sinks);
    tile.write_each(sinks, gradients.sinks, q_start_);
  }

  const BackwardJob& job_;
  const Call& call_;
  const int64_t capacity_, q_strips_, grad_q_pitch_, out_strips_, k_pitch_, across_pitch_, v_pitch_;
  QueryTile* const tiles_;
  TileState* const states_;
  Strip* const q_;         // [tile][dim]
  float* const grad_q_;    // [query][dim]
  Strip* const grad_out_;  // [tile][dim]
  Strip* const out_;       // [dim]
  // [key][dim]. Scores sum k over its dims, and grad_q sums it over its keys. A format that packs
  // pairs needs a copy for each: `k_` and `k_across_`. So does a block with a key that is not
  // finite.
  float *const k_, *const k_across_, *const v_;
  Strip *const scores_, *const grad_p_, *const slope_, *const kept_;  // [key]
  // [tile][key] if a bias has a gradient, which must wait for the task's turn. Otherwise [key].
  Strip* const grad_logits_;
  float* const staging_;
  NegligibleBlocks negligible_;
  Interpreter score_mod_;
  KeyGradient<Format> grad_k_, grad_v_;
  Prefetcher ahead_;
  TaskTiles share_ = {};
  int64_t q_start_ = 0;
  int64_t sums_copy_ = 0;  // which of `Gradients::source_sums` this task adds to
  // Whether no other task has this KV head, so that its gradients need no accumulator.
  bool is_alone_ = false;
  const float* k_for_grad_q_ = nullptr;  // `k_` or `k_across_`
};

template <class Format>
void backward(const Call& call, const Gradients& gradients, const Pool& pool) {
  if (Work::is_empty(call)) return;
  const BackwardJob job(call, gradients, pool);
  run_tasks<BackwardTask<Format>, &BackwardTask<Format>::run>(pool, job.batches(pool), job);
}

}  // namespace
}  // namespace attnfuse
