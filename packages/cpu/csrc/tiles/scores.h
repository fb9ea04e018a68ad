// What happens to a block of scaled scores before the softmax: the cap, biases, ALiBi and masks.
#pragma once

#include "../vectors/vector_math.h"
#include "mask_summary.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

inline void apply_softcap(float limit, Strip* scores, int64_t strips, int vectors) {
  if (limit == 0) return;
  const SoftCap cap(limit);
  with_vectors(vectors, [&]<int kVectors>() {
    for (Floats* strip = scores[0]; strip < scores[strips]; strip += kTileVectors) {
      Ints far = {};
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) far |= cap.is_far(strip[v]);
      // Most scores lie well within their cap. Either branch gives those the same bits.
      if (__builtin_expect(any(far), 0)) {
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) strip[v] = cap(strip[v]);
      } else {
        ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) strip[v] = cap.near(strip[v]);
      }
    }
  });
}

// Whether a key within its sequence's length can be hidden from a query.
inline bool may_hide(const Call& call) {
  return call.mask.data || call.bias_count || call.sparse_runs || call.score_mod.main ||
         min(call.left, call.right) < kUnbounded;
}

// The scores of one query tile against keys of one block. `data` has room for a whole block.
struct ScoreBlock {
  const Call& call;
  const MaskSummary& summary;
  const QueryTile& tile;
  KeyRange keys;
  Strip* data;
  float* staging;

  void prefetch_terms(Prefetcher& ahead) const {
    for (int n = 0; n < summary.terms(); ++n) {
      if (!summary.matters(n, tile, keys)) continue;
      const View& term = summary.term(n);
      const int rows = tile.shares_row(term) ? 1 : tile.count;
      for (int lane = 0; lane < rows; ++lane) {
        ahead.soon.add(term, tile.row(term, lane, 0, keys.begin), 1, keys.size());
      }
    }
  }

  // Whether `add_biases_and_hide` has anything to do.
  bool is_biased_or_hidden() const {
    for (int n = 0; n < summary.terms(); ++n) {
      if (summary.matters(n, tile, keys)) return true;
    }
    return call.alibi.data || call.score_mod.main || !tile.sparse.shows_all(keys) ||
           (keys & tile.seen_by_all).size() < keys.size();
  }

  // Zeroes whatever lies where a resetting mask is False.
  void reset() const {
    if (call.reset_after < 0 || !summary.matters(call.bias_count, tile, keys)) return;
    combine(call.mask, [](Floats score, Floats keep) { return keep != 0 ? score : 0; });
  }

  void add_biases_and_hide() const {
    for (int n = 0; n < call.bias_count; ++n) {
      if (n == call.reset_after) reset();
      if (!summary.matters(n, tile, keys)) continue;
      combine(call.biases[n], [](Floats score, Floats bias) {
        return bias == -kInfinity ? bias : score + bias;  // It hides a key that is NaN too.
      });
    }
    if (call.alibi.data) add_alibi();
    if (call.mask.data && call.reset_after < 0 && summary.matters(call.bias_count, tile, keys)) {
      combine(call.mask, [](Floats score, Floats keep) { return keep != 0 ? score : -kInfinity; });
    }
    tile.sparse.hide(keys, data, tile.vectors);
    // Only the edges of the band hold keys that some lanes see and others don't.
    const int64_t interior = min(max(tile.seen_by_all.begin, keys.begin), keys.end);
    hide_outside_band({keys.begin, interior});
    hide_outside_band({max(interior, tile.seen_by_all.end), keys.end});
  }

  // Zeroes another block of strips wherever the logit is -inf.
  void zero_where_hidden(Strip* other) const {
    for (int v = 0; v < tile.vectors; ++v) {
      for (int64_t n = 0; n < keys.size(); ++n)
        other[n][v] = data[n][v] == -kInfinity ? 0 : other[n][v];
    }
  }

 private:
  // `change(v)` gives a function from (score, key) to the new score, for one vector of queries.
  template <class Change>
  ATTNFUSE_INLINE void update(KeyRange range, Change change) const {
    if (range.empty()) return;
    for (int v = 0; v < tile.vectors; ++v) {
      const auto of_vector = change(v);
      Strip* scores = data + (range.begin - keys.begin);
      _Pragma("GCC unroll 2") for (int32_t key = range.begin; key < range.end; ++key, ++scores) {
        (*scores)[v] = of_vector((*scores)[v], key);
      }
    }
  }

  // Combines each score with its element of a [batch, head, query, key] view.
  template <class Combine>
  void combine(const View& term, Combine with) const {
    if (tile.shares_row(term)) {
      read_row(term, tile.row(term, 0, 0, keys.begin), keys.size(), staging);
      update(keys, [&](int) {
        return [with, row = staging, first = keys.begin](Floats score, int32_t key) {
          return with(score, splat(row[key - first]));
        };
      });
      return;
    }
    tile.read_transposed(term, 0, keys.begin, keys.size(), staging,
                         [with, scores = data](int64_t n, int v, Floats values) {
                           scores[n][v] = with(scores[n][v], values);
                         });
  }

  void add_alibi() const {
    Strip slopes;
    tile.read_each(call.alibi, slopes);
    update(keys, [&](int v) {
      return [&, v, slope = slopes[v]](Floats score, int32_t key) {
        return score - slope * tile.distance(v, key);
      };
    });
  }

  void hide_outside_band(KeyRange range) const {
    update(range, [&](int v) {
      // Below `begin`, the difference wraps around.
      const Words begin = (Words)tile.begin[v],
                  count = (Words)max(tile.end[v] - tile.begin[v], Ints{});
      return [=](Floats score, uint32_t key) { return key - begin < count ? score : -kInfinity; };
    });
  }
};

}  // namespace
}  // namespace attnfuse
