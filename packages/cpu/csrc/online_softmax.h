// A softmax over keys that arrive block by block, for one tile of queries.
#pragma once

#include "query_tile.h"
#include "survey.h"
#include "vector_math.h"

namespace attnfuse {
namespace {

// Logits stay in natural units until their maximum is subtracted: scaling a bias of finfo.min by
// log2(e) first would overflow, and hide a key that is only very unlikely.
struct OnlineSoftmax {
  Strip peak;   // the largest logit so far
  Strip total;  // the sum of exp(logit - peak) so far

  // A sink is a logit that was seen before any key.
  void start(const QueryTile& tile, const View& sinks) {
    for (Floats& none : peak) none = splat(-kInfinity);
    if (sinks.data) tile.read_each(sinks, peak);
    for (int v = 0; v < kTileVectors; ++v) total[v] = exp_nonpositive(peak[v] - shift(v));
  }

  // Turns logits into exp(logit - peak). Sums over earlier blocks must be multiplied by `decay`.
  // Only the first `kVectors` of each strip take part.
  template <int kVectors = kTileVectors>
  void absorb(Strip* block, int64_t keys, Strip& decay) {
    constexpr int kKeys = kVectors == 1 ? 4 : 2;  // at a time, to have enough independent work
    Floats highest[kVectors], base[kVectors], sum[kVectors] = {};
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
      for (int64_t key = keys; key % kKeys; ++key) block[key][v] = splat(-kInfinity);
      highest[v] = peak[v];
    }
    _Pragma("GCC unroll 2") for (int64_t key = 0; key < keys; key += 2) {
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        highest[v] = max(max(block[key][v], block[key + 1][v]), highest[v]);
      }
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) base[v] = finite_or_zero(highest[v]);

    for (int64_t key = 0; key < keys; key += kBlockKeys) {  // A longer sum would lose accuracy.
      Floats part[kVectors] = {};
      for (Strip* first = block + key; first < block + min(key + kBlockKeys, keys);
           first += kKeys) {
        Floats weights[kKeys * kVectors], run[kVectors];
        ATTNFUSE_UNROLL for (int n = 0; n < kKeys * kVectors; ++n) {
          weights[n] = first[n / kVectors][n % kVectors] - base[n % kVectors];
        }
        exp_nonpositive(weights);
        ATTNFUSE_UNROLL for (int n = 0; n < kKeys * kVectors; ++n) {
          first[n / kVectors][n % kVectors] = weights[n];
          run[n % kVectors] = n < kVectors ? weights[n] : run[n % kVectors] + weights[n];
        }
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) part[v] += run[v];
      }
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) sum[v] += part[v];
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
      decay[v] = exp_nonpositive(peak[v] - base[v]);
      total[v] = fma(total[v], decay[v], sum[v]);
      peak[v] = highest[v];
    }
  }

  // Takes in a softmax over other keys. Sums over its keys must be multiplied by `weight`.
  void merge(const OnlineSoftmax& other, Strip& decay, Strip& weight) {
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats before = peak[v];
      peak[v] = max(other.peak[v], before);
      decay[v] = exp_nonpositive(before - shift(v));
      weight[v] = exp_nonpositive(other.peak[v] - shift(v));
      total[v] = total[v] * decay[v] + other.total[v] * weight[v];
    }
  }

  // A probability is exp(logit - shift) * inverse_total, which is 0 for a query that saw nothing.
  Floats shift(int v) const { return finite_or_zero(peak[v]); }
  Floats inverse_total(int v) const { return total[v] == 0 ? 0 : 1 / total[v]; }

  // Whether some query has met no logit yet that outweighs a faint one.
  bool needs_faint_keys(const QueryTile& tile) const {
    for (int lane = 0; lane < tile.count; ++lane) {
      if (peak[lane / kLanes][lane % kLanes] < kOutweighsFaint) return true;
    }
    return false;
  }

  void write_lse(const QueryTile& tile, const View& view, int64_t start) const {
    Strip lse;
    for (int lane = 0; lane < tile.count; ++lane) {
      const int v = lane / kLanes, n = lane % kLanes;
      lse[v][n] = peak[v][n] + __builtin_log(total[v][n]);
    }
    tile.write_each(lse, view, start);
  }

 private:
  // While all logits are -inf, subtracting their maximum would give NaN.
  static Floats finite_or_zero(Floats peak) { return peak == -kInfinity ? 0 : peak; }
};

}  // namespace
}  // namespace attnfuse
