// The forward pass with its forward-mode product: how `out` and `lse` move as the inputs move along
// their tangents. With p for the probabilities, and a d in front of each tangent,
//
//   d_logit = scale * (dq . k + q . dk) * the cap's slope + d_bias - d_alibi * distance
//   d_lse   = the sum over keys of p * d_logit, with the sink as one more key
//   d_out   = the sum over keys of p * (d_logit - d_lse) * v + p * dv
//
// So it has forward's two products three times: on (q, k, v), on (dq, k, v) and on (q, dk, dv).
#pragma once

#include "../tiles/dropout.h"
#include "../tiles/mask_summary.h"
#include "../tiles/negligible.h"
#include "../tiles/online_softmax.h"
#include "../tiles/scores.h"
#include "../tiles/tile_products.h"
#include "../tiles/work.h"

namespace attnfuse {
namespace {

constexpr int64_t kMaxTangentQueries = 256;

struct TangentJob {
  TangentJob(const Call& call, const Call& tangent, const Pool& pool, bool zeroes_hidden_values)
      : call(call),
        tangent(tangent),
        of_dq(products_on(tangent.q, call.k, call.v, tangent.q.data, true)),
        of_dkv(products_on(call.q, tangent.k, tangent.v, tangent.k.data, tangent.v.data)),
        zeroes_hidden_values(zeroes_hidden_values),
        summary(call, pool),
        tangent_summary(tangent, pool),
        work(call, pool, kMaxTangentQueries) {}

  // A product whose tangent is zero gets no dims, and so costs nothing.
  Call products_on(const View& q, const View& k, const View& v, bool has_scores,
                   bool has_values) const {
    Call some = call;
    some.q = q, some.k = k, some.v = v;
    some.head_dim *= has_scores, some.v_head_dim *= has_values;
    some.softcap = 0;
    return some;
  }

  const Call &call, &tangent;
  const Call of_dq, of_dkv;
  const bool zeroes_hidden_values;
  const MaskSummary summary, tangent_summary;
  const Work work;
  mutable bool wrote_nan = false;
};

template <class Format>
class TangentTask {
 public:
  TangentTask(const TangentJob& job, Arena& arena)
      : job_(job),
        call_(job.call),
        primal_(call_, job.work.tiles_per_task, arena),
        of_dq_(job.of_dq, job.work.tiles_per_task, arena),
        of_dkv_(job.of_dkv, job.work.tiles_per_task, arena),
        tiles_(arena.take<QueryTile>(job.work.tiles_per_task)),
        rows_(arena.take<RowSums>(job.work.tiles_per_task)),
        staging_(arena.take<float>(staging_size(call_, kBlockKeys))),
        negligible_(call_, job.summary, tiles_, staging_) {}

  void run(int64_t task, bool) {
    const TaskTiles share = job_.work.assign(job_.work.head_by_head(task), tiles_);
    if (share.tiles == 0) return;
    negligible_.start(share);
    for (int64_t t = 0; t < share.tiles; ++t) start(t);
    if (visit(share, Visibility::kVisible)) visit(share, Visibility::kNegligible);
    for (int64_t t = 0; t < share.tiles; ++t) finish(t);
  }

 private:
  using Products = TileProducts<Format>;

  struct RowSums {
    OnlineSoftmax softmax;
    Strip d_total,
        d_lse;  // of the keys so far: the sum of exp(logit - peak) * d_logit, and its mean
  };

  void start(int64_t t) {
    const QueryTile& tile = tiles_[t];
    for_all([&](Products& products) { products.start(t, tile, staging_); });
    auto& [softmax, d_total, d_lse] = rows_[t];
    softmax.start(tile, call_.sinks);
    fill(d_lse, 0);
    if (job_.tangent.sinks.data) tile.read_each(job_.tangent.sinks, d_lse);
    for (int v = 0; v < tile.vectors; ++v) {
      d_total[v] = d_lse[v] = softmax.total[v] == 0 ? 0 : d_lse[v];
    }
  }

  // Goes through the blocks of one visibility, and returns whether it passed any negligible one by.
  bool visit(const TaskTiles& share, Visibility wanted) {
    bool found_negligible = false;
    for (KeyRange block = share.block_from(share.keys.begin, share.keys); !block.empty();) {
      const KeyRange next = share.block_after(block, share.keys);
      bool loaded = false;
      for (int64_t t = 0; t < share.tiles; ++t) {
        const KeyRange seen = tiles_[t].keys_in(block);
        const Visibility visibility = job_.summary.visibility(tiles_[t], seen);
        found_negligible |= visibility == Visibility::kNegligible;
        if (visibility != wanted) continue;
        if (wanted == Visibility::kNegligible &&
            !negligible_.are_needed(t, seen, block, rows_[t].softmax))
          continue;
        if (!loaded) load_block(share, block, next);
        loaded = true;
        add_block(t, seen);
      }
      block = next;
    }
    return found_negligible;
  }

  void load_block(const TaskTiles& share, KeyRange block, KeyRange next) {
    for_all([&](Products& products) {
      products.load_block({share.batch, share.kv_head, block}, {share.batch, share.kv_head, next});
    });
  }

  void add_block(int64_t t, KeyRange keys) {
    const QueryTile& tile = tiles_[t];
    for_all([&](Products& products) {
      ahead_.soon.clear();
      products.multiply_keys(t, tile, keys, ahead_);
    });
    if (call_.softcap > 0) apply_slope_of_cap(tile, keys.size());
    const ScoreBlock logits = {call_, job_.summary, tile, keys, primal_.strips(), staging_};
    if (logits.is_biased_or_hidden()) logits.add_biases_and_hide();
    add_tangents_of_terms(tile, keys);
    if (job_.zeroes_hidden_values) zero_hidden_values(tile, keys);

    Strip decay;
    primal_.absorb(rows_[t].softmax, tile, keys, decay);
    if (call_.dropout > 0) {  // The weights are then left unpacked.
      weigh<Float32Format>(t, keys.size(), decay);
      drop_weights(tile, keys);
    } else {
      weigh<Format>(t, keys.size(), decay);
    }
    for_all([&](Products& products) { products.multiply_values(t, tile, keys, decay, ahead_); });
  }

  void apply_slope_of_cap(const QueryTile& tile, int64_t keys) const {
    const float inverse_cap = 1 / call_.softcap;
    for_each_score(tile, keys, [=](Floats capped, Floats& by_dq, Floats& by_dk) {
      const Floats tanh = capped * inverse_cap, slope = 1 - tanh * tanh;
      by_dq *= slope, by_dk *= slope;
    });
  }

  // Adds the tangents of biases and ALiBi to one part of d_logit. A resetting mask zeroes both
  // parts.
  void add_tangents_of_terms(const QueryTile& tile, KeyRange keys) const {
    ScoreBlock part = {job_.tangent, job_.tangent_summary, tile, keys, of_dkv_.strips(), staging_};
    part.reset();
    part.data = of_dq_.strips();
    if (job_.tangent_summary.terms() || job_.tangent.alibi.data) part.add_biases_and_hide();
  }

  // `Products` finds hidden keys by the -inf in its own strips, so copy those to the tangents'.
  void zero_hidden_values(const QueryTile& tile, KeyRange keys) {
    for_each_score(tile, keys.size(), [](Floats logit, Floats& by_dq, Floats& by_dk) {
      by_dq = logit == -kInfinity ? logit : by_dq;
      by_dk = logit == -kInfinity ? logit : by_dk;
    });
    for_all([&](Products& products) { products.zero_hidden_values(tile, keys); });
  }

  // Writes the tangent products' weights, packed as p is. Subtracting d_lse from each d_logit,
  // rather than from the final sum, avoids cancellation when they share a large offset.
  template <class Packing>
  void weigh(int64_t t, int64_t keys, const Strip& decay) const {
    constexpr int kDepth = Packing::kDepth;
    const Strip* const weights = primal_.strips();
    Strip *const by_dq = of_dq_.strips(), *const by_dk = of_dkv_.strips();
    RowSums& row = rows_[t];
    Strip change;
    with_vectors(tiles_[t].vectors, [&]<int kVectors>() {
      Strip sum = {}, d_lse;
      for (int64_t word = 0; word < words_of<Packing>(keys); ++word) {
        ATTNFUSE_UNROLL for (int each = 0; each < kDepth * kVectors; ++each) {
          const int64_t v = each % kVectors, key = word * kDepth + each / kVectors;
          const Floats p = Packing::unpack(weights[word][v], each / kVectors);
          by_dq[key][v] = p == 0 ? 0 : by_dq[key][v] + by_dk[key][v];  // A hidden one may be NaN.
          sum[v] = fma(p, by_dq[key][v], sum[v]);
        }
      }
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        row.d_total[v] = fma(row.d_total[v], decay[v], sum[v]);
        d_lse[v] = row.d_total[v] * row.softmax.inverse_total(v);
        change[v] = d_lse[v] - row.d_lse[v], row.d_lse[v] = d_lse[v];
      }
      for (int64_t word = 0; word < words_of<Packing>(keys); ++word) {
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
          Floats weighed[kDepth];
          ATTNFUSE_UNROLL for (int n = 0; n < kDepth; ++n) {
            const Floats p = Packing::unpack(weights[word][v], n);
            weighed[n] = p * (by_dq[word * kDepth + n][v] - d_lse[v]);
          }
          by_dq[word][v] = Packing::pack(weighed), by_dk[word][v] = weights[word][v];
        }
      }
    });
    correct_earlier_blocks(t, change);
  }

  // Earlier blocks subtracted an older d_lse, so this subtracts the difference.
  void correct_earlier_blocks(int64_t t, Strip& change) const {
    const int64_t dims = call_.v_head_dim;
    for (int lane = 0; lane < tiles_[t].count; ++lane) {
      float *const out = primal_.sums(t)[lane], *const d_out = of_dq_.sums(t)[lane];
      const Floats less = splat(-floats(&change)[lane]);
      for (int64_t dim = 0; dim < dims; dim += kLanes) {
        store(d_out + dim, fma(less, load<Floats>(out + dim), load<Floats>(d_out + dim)));
      }
    }
  }

  void drop_weights(const QueryTile& tile, KeyRange keys) const {
    drop(call_, tile, keys, primal_.strips());
    for_each_score(tile, keys.size(), [](Floats p, Floats& for_v, Floats& for_dv) {
      for_v = p == 0 ? 0 : for_v, for_dv = p;
    });
  }

  void finish(int64_t t) {
    const QueryTile& tile = tiles_[t];
    const Call& tangent = job_.tangent;
    const OnlineSoftmax& softmax = rows_[t].softmax;
    const int64_t start = call_.sequences[tile.batch].q_start, dims = call_.v_head_dim;
    Strip factors;
    for (int v = 0; v < tile.vectors; ++v) {
      factors[v] = softmax.inverse_total(v) * float(1 / (1 - call_.dropout));
    }
    softmax.write_lse(tile, call_.lse, start);
    tile.write_each(rows_[t].d_lse, tangent.lse, start);

    Ints is_nan = {};
    for (int lane = 0; lane < tile.count; ++lane) {
      float *const out = primal_.sums(t)[lane], *const d_out = of_dq_.sums(t)[lane];
      for (int64_t dim = 0; dim < dims; dim += kLanes) {
        Floats sum = load<Floats>(d_out + dim);
        if (tangent.v.data) sum += load<Floats>(of_dkv_.sums(t)[lane] + dim);
        store(d_out + dim, sum);
        is_nan |= (sum + load<Floats>(out + dim)) * 0 != 0;
      }
      const float factor = floats(&factors)[lane];
      write_row(call_.out, out, factor, dims, tile.row(call_.out, lane, start));
      write_row(tangent.out, d_out, factor, dims, tile.row(tangent.out, lane, start));
    }
    if (any(is_nan)) __atomic_store_n(&job_.wrote_nan, true, __ATOMIC_RELAXED);
  }

  // A real loop, so that the code of the products is compiled once.
  void for_all(auto use) {
    Products* const all[] = {&of_dkv_, &of_dq_, &primal_};
    _Pragma("GCC unroll 1") for (Products* products : all) use(*products);
  }

  // Calls `use` with what each of the three holds for a score.
  void for_each_score(const QueryTile& tile, int64_t keys, auto use) const {
    Strip *const a = primal_.strips(), *const b = of_dq_.strips(), *const c = of_dkv_.strips();
    for (int64_t key = 0; key < keys; ++key) {
      for (int v = 0; v < tile.vectors; ++v) use(a[key][v], b[key][v], c[key][v]);
    }
  }

  const TangentJob& job_;
  const Call& call_;
  // Their strips hold the logits and two parts of d_logit, and then the weights of their values.
  Products primal_, of_dq_, of_dkv_;
  QueryTile* const tiles_;
  RowSums* const rows_;
  float* const staging_;
  NegligibleBlocks negligible_;
  Prefetcher ahead_;
};

template <class Format>
void tangents(const Call& call, const Call& tangent, const Pool& pool) {
  if (Work::is_empty(call)) return;
  const auto writes_nan = [&](bool zeroes_hidden_values) {
    const TangentJob job(call, tangent, pool, zeroes_hidden_values);
    const int64_t tasks = job.work.tasks();
    using Task = TangentTask<Format>;
    run_tasks<Task, &Task::run>(pool, job.work.batches(tasks, pool), job);
    return job.wrote_nan;
  };
  // As in forward, hidden values are zeroed only in a second pass, if the first wrote a NaN.
  if (writes_nan(false) && may_hide(call)) writes_nan(true);
}

}  // namespace
}  // namespace attnfuse
