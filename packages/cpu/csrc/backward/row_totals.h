// What backward must know of each query's whole row of scores: its softmax, and
//
//   delta = (the sum over keys of p * grad_p) - grad_lse
//
// That sum equals out . grad_out, which needs no keys. But forward rounded `lse` and `out`. Where
// that would show, a tile recomputes the softmax and the sum from its keys.
#pragma once

#include "../tiles/online_softmax.h"

namespace attnfuse {
namespace {

// The larger `lse` is, the more its rounding changes exp(logit - lse), so past this a tile
// recomputes. At worst, under a bias of finfo.min, lse = peak + log(total) rounds to the peak
// alone.
constexpr float kMaxTrustedLse = 64;

class RowTotals {
 public:
  // Takes the softmax from forward's `lse`. `delta` is not known yet.
  void start(const Call& call, const Gradients& gradients, const QueryTile& tile) {
    const int64_t first = call.sequences[tile.batch].q_start;
    vectors_ = tile.vectors;
    if (gradients.lse.data) tile.read_each(gradients.lse, grad_lse_, first);
    tile.read_each(call.lse, softmax.peak, first);
    for (int v = 0; v < vectors_; ++v) {
      softmax.total[v] = splat(1);
      if (!gradients.lse.data) grad_lse_[v] = Floats{};
      grad_lse_[v] = softmax.peak[v] == -kInfinity ? 0 : grad_lse_[v];
      delta[v] = weighted_grad_p_[v] = Floats{};
    }
    recomputed_.start(tile, call.sinks);
  }

  bool is_lse_coarse() const {
    Ints coarse = {};
    for (int v = 0; v < vectors_; ++v) coarse |= abs(softmax.shift(v)) > kMaxTrustedLse;
    return any(coarse);
  }

  // If one key has all the weight, `out` is its value and grad_p - delta must be exactly 0. So this
  // dot product is summed in the same order as those of grad_p.
  template <class Format>
  void take_delta_from(const Strip* out, const Strip* grad_out, int64_t dims) {
    multiply_lanes<Format>(out, grad_out, dims, vectors_, delta);
    for (int v = 0; v < vectors_; ++v) delta[v] -= grad_lse_[v];
  }

  // Adds a block to the new totals, and turns its logits into exp(logit - peak). `kept` is
  // dropout's factor, or null.
  void recompute(Strip* logits, const Strip* grad_p, const Strip* kept, int64_t keys) {
    Strip decay;
    recomputed_.absorb(logits, keys, vectors_, decay);
    for (int v = 0; v < vectors_; ++v) {
      Floats sums[4] = {};
      for (int64_t first = 0; first < keys; first += 4) {
        ATTNFUSE_UNROLL for (int n = 0; n < 4; ++n) {
          const int64_t key = first + n;
          if (key >= keys) break;
          const Floats grad = kept ? grad_p[key][v] * kept[key][v] : grad_p[key][v];
          sums[n] = fma(logits[key][v], grad, sums[n]);
        }
      }
      const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      weighted_grad_p_[v] = fma(weighted_grad_p_[v], decay[v], sum);
    }
  }

  void adopt_recomputed() {
    softmax = recomputed_;
    for (int v = 0; v < vectors_; ++v) {
      delta[v] = weighted_grad_p_[v] * softmax.inverse_total(v) - grad_lse_[v];
    }
  }

  // Turns each query's sink into its share of that sink's gradient.
  void differentiate_sinks(Strip& sinks) const {
    for (int v = 0; v < vectors_; ++v) {
      const Floats weight = exp_nonpositive(sinks[v] - softmax.shift(v));
      sinks[v] = -weight * softmax.inverse_total(v) * delta[v];
    }
  }

  OnlineSoftmax softmax;
  Strip delta;

 private:
  // The new totals: its softmax, and its sum of exp(logit - peak) * grad_p.
  OnlineSoftmax recomputed_;
  Strip weighted_grad_p_;
  Strip grad_lse_;
  int vectors_;
};

}  // namespace
}  // namespace attnfuse
