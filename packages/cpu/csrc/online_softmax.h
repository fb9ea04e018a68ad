// A softmax over keys that arrive block by block, for one tile of queries.
#pragma once

#include "gemm.h"
#include "vector_math.h"

namespace attnfuse {
namespace {

// Logits stay in natural units until their maximum is subtracted: scaling a bias of finfo.min by
// log2(e) first would overflow, and hide a key that is only very unlikely.
struct OnlineSoftmax {
  Strip peak;   // the largest logit so far
  Strip total;  // the sum of exp(logit - peak) so far

  // A sink is a logit that was seen before any key. -inf stands for none.
  void start(const Strip& sinks) {
    for (int v = 0; v < kTileVectors; ++v) {
      peak[v] = sinks[v];
      total[v] = exp_nonpositive(sinks[v] - finite_or_zero(sinks[v]));
    }
  }

  // Turns logits into exp(logit - peak). Sums over earlier blocks must be multiplied by `decay`.
  void absorb(Strip* block, int64_t keys, Strip& decay) {
    Strip highest, shift, sum = {};
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) highest[v] = peak[v];
    for (int64_t key = 0; key < keys; key += 2) {  // In pairs, to halve the dependency chain.
      const Strip& next = block[min(key + 1, keys - 1)];
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        highest[v] = max(max(block[key][v], next[v]), highest[v]);
      }
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) shift[v] = finite_or_zero(highest[v]);

    _Pragma("GCC unroll 2") for (int64_t key = 0; key < keys; ++key) {
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats weight = exp_nonpositive(block[key][v] - shift[v]);
        block[key][v] = weight;
        sum[v] += weight;
      }
    }
    ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      decay[v] = exp_nonpositive(peak[v] - shift[v]);
      total[v] = fma(total[v], decay[v], sum[v]);
      peak[v] = highest[v];
    }
  }

  // What normalises the sums: 0 for a query that saw nothing.
  Floats inverse_total(int v) const { return total[v] == 0 ? 0 : 1 / total[v]; }

  float lse(int lane) const {
    const int v = lane / kLanes, n = lane % kLanes;
    return peak[v][n] + __builtin_logf(total[v][n]);
  }

 private:
  // While all logits are -inf, subtracting their maximum would give NaN.
  static Floats finite_or_zero(Floats peak) { return peak == -kInfinity ? 0 : peak; }
};

}  // namespace
}  // namespace attnfuse
