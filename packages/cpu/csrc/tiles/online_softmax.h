// A softmax over keys that arrive block by block, for one tile of queries.
#pragma once

#include "../vectors/vector_math.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

// Logits stay in natural units until their maximum is subtracted: scaling a bias of finfo.min by
// log2(e) first would overflow, and hide a key that is only very unlikely.
struct OnlineSoftmax {
  Strip peak;   // the largest logit so far
  Strip total;  // the sum of exp(logit - peak) so far

  // A sink is a logit that was seen before any key.
  void start(const QueryTile& tile, const View& sinks) {
    fill(peak, -kInfinity);
    fill(total, 0);
    if (!sinks.data) return;
    tile.read_each(sinks, peak);
    for (int v = 0; v < tile.vectors; ++v) total[v] = exp_nonpositive(peak[v] - shift(v));
  }

  // Turns logits into exp(logit - peak), packed as by `pack_strips`. Sums over earlier blocks must
  // be multiplied by `decay`.
  template <class Format = Float32Format>
  void absorb(Strip* block, int64_t keys, int vectors, Strip& decay) {
    if (keys % 2) fill(block[keys], -kInfinity);
    with_vectors(vectors, [&]<int kVectors>() __attribute__((noinline)) {
      Strip highest, sum;
      find_highest<kVectors>(block, keys, highest);
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) highest[v] = max(highest[v], peak[v]);
      exponentiate<Format, kVectors>(block, keys, highest, sum);
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) decay[v] = advance(v, highest[v], sum[v]);
    });
  }

  // The same for a few queries, whose logits share the lanes: lane n is of query
  // `first` + n % `width`. It sets only their lanes of `decay`.
  void absorb_dense(Strip* block, int64_t strips, int first, int width, Strip& decay) {
    const int v = first / kLanes;
    const Ints is_theirs = (Words)(lane_numbers() - first % kLanes) < width;
    Strip highest, sum;
    if (strips % 2) fill(block[strips], -kInfinity);
    find_highest<kTileVectors>(block, strips, highest);
    highest[0] = max(highest[0], is_theirs ? peak[v] : splat(-kInfinity));
    const Floats top = fold(highest, width, [](Floats a, Floats b) { return max(a, b); });
    ATTNFUSE_UNROLL for (Floats& each : highest) each = top;
    exponentiate<Float32Format, kTileVectors>(block, strips, highest, sum);
    const Floats added = fold(sum, width, [](Floats a, Floats b) { return a + b; });
    const Floats factor = advance(v, is_theirs ? top : peak[v], is_theirs ? added : 0);
    decay[v] = is_theirs ? factor : decay[v];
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

  // Whether every query has met a logit above the threshold. If that is NaN, none has.
  bool is_above(float threshold, const QueryTile& tile) const {
    Ints falls_short = {};
    for (int v = 0; v < tile.vectors; ++v) {
      falls_short |= ~(peak[v] > threshold) & (lane_numbers() + v * kLanes < tile.count);
    }
    return !any(falls_short);
  }

  void write_lse(const QueryTile& tile, const View& view, int64_t start) const {
    Strip lse;
    for (int v = 0; v < tile.vectors; ++v) lse[v] = plus_log(peak[v], total[v]);
    tile.write_each(lse, view, start);
  }

 private:
  template <int kDistance>
  struct Partner {
    static constexpr int lane(int n) { return n ^ kDistance; }
  };

  // Joins all the lanes of a strip that are equal modulo `width`, and gives each their result.
  template <int kDistance = kLanes / 2>
  static ATTNFUSE_INLINE Floats fold(Floats x, int width, auto join) {
    if (kDistance < width) return x;
    x = join(x, shuffle<Partner<kDistance>>(x, x));
    if constexpr (kDistance > 1) return fold<kDistance / 2>(x, width, join);
    return x;
  }
  static ATTNFUSE_INLINE Floats fold(const Strip& strip, int width, auto join) {
    Floats x = strip[0];
    ATTNFUSE_UNROLL for (int v = 1; v < kTileVectors; ++v) x = join(x, strip[v]);
    return fold(x, width, join);
  }

  // These two take strips in pairs, to have enough independent work.
  template <int kVectors>
  static ATTNFUSE_INLINE void find_highest(const Strip* block, int64_t strips, Strip& highest) {
    fill(highest, -kInfinity);
    _Pragma("GCC unroll 2") for (int64_t n = 0; n < strips; n += 2) {
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        highest[v] = max(max(block[n][v], block[n + 1][v]), highest[v]);
      }
    }
  }

  template <class Format, int kVectors>
  static ATTNFUSE_INLINE void exponentiate(Strip* block, int64_t strips, const Strip& highest,
                                           Strip& sum) {
    Strip base;
    ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) base[v] = finite_or_zero(highest[v]);
    fill(sum, 0);
    for (int64_t first = 0; first < strips; first += kBlockKeys) {  // A longer sum would lose bits.
      Strip part = {};
      for (int64_t n = first; n < min(first + kBlockKeys, strips); n += 2) {
        Floats weights[2 * kVectors];
        ATTNFUSE_UNROLL for (int each = 0; each < 2 * kVectors; ++each) {
          const int v = each % kVectors;
          weights[each] = block[n + each / kVectors][v] - base[v];
        }
        Format::exponentiate(weights);
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats even = weights[v], odd = weights[kVectors + v];
          part[v] += even + odd;
          if constexpr (Format::kDepth == 2) {
            block[n >> 1][v] = Format::pack({even, odd});
          } else {
            block[n][v] = even, block[n + 1][v] = odd;
          }
        }
      }
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) sum[v] += part[v];
    }
  }

  // Returns the decay.
  ATTNFUSE_INLINE Floats advance(int v, Floats highest, Floats sum) {
    const Floats decay = exp_nonpositive(peak[v] - finite_or_zero(highest));
    total[v] = fma(total[v], decay, sum);
    peak[v] = highest;
    return decay;
  }

  // While all logits are -inf, subtracting their maximum would give NaN.
  static Floats finite_or_zero(Floats peak) { return peak == -kInfinity ? 0 : peak; }
};

}  // namespace
}  // namespace attnfuse
