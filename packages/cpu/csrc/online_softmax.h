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
  static constexpr int64_t kRunKeys = 12;

  Strip peak;   // the largest logit so far
  Strip total;  // the sum of exp(logit - peak) so far

  // A sink is a logit that was seen before any key.
  void start(const QueryTile& tile, const View& sinks) {
    for (Floats& none : peak) none = splat(-kInfinity);
    if (sinks.data) tile.read_each(sinks, peak);
    for (int v = 0; v < kTileVectors; ++v) total[v] = exp_nonpositive(peak[v] - shift(v));
  }

  // Turns logits into exp(logit - peak). Sums over earlier blocks must be multiplied by `decay`.
  void absorb(Strip* block, int64_t keys, Strip& decay) {
    Strip highest, base, sum = {};
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) highest[v] = peak[v];
    for (int64_t key = 0; key < keys; key += 2) {  // In pairs, to halve the dependency chain.
      const Strip& next = block[min(key + 1, keys - 1)];
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        highest[v] = max(max(block[key][v], next[v]), highest[v]);
      }
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) base[v] = finite_or_zero(highest[v]);

    // Short runs of keys are summed first, which keeps the total accurate.
    for (int64_t first = 0; first < keys; first += kRunKeys) {
      Strip run = {};
      _Pragma("GCC unroll 2") for (int64_t key = first; key < min(first + kRunKeys, keys); ++key) {
        ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          run[v] += block[key][v] = exp_nonpositive(block[key][v] - base[v]);
        }
      }
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) sum[v] += run[v];
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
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
  bool needs_faint_keys() const {
    Ints low = {};
    for (int v = 0; v < kTileVectors; ++v) low |= peak[v] < kOutweighsFaint;
    return any(low);
  }

  void log_denominators(Strip& lse) const {
    for (int v = 0; v < kTileVectors; ++v) {
      for (int n = 0; n < kLanes; ++n) lse[v][n] = peak[v][n] + __builtin_log(total[v][n]);
    }
  }

 private:
  // While all logits are -inf, subtracting their maximum would give NaN.
  static Floats finite_or_zero(Floats peak) { return peak == -kInfinity ? 0 : peak; }
};

}  // namespace
}  // namespace attnfuse
