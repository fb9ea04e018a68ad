// What happens to a block of scaled scores before the softmax: the cap, biases, ALiBi and masks.
#pragma once

#include "query_tile.h"
#include "survey.h"
#include "vector_math.h"

namespace attnfuse {
namespace {

inline void apply_softcap(float limit, Strip* scores, int64_t strips) {
  if (limit == 0) return;
  const SoftCap cap(limit);
  for (Strip* strip = scores; strip < scores + strips; ++strip) {
    Ints far = {};
    ATTNFUSE_UNROLL for (const Floats& score : *strip) far |= cap.is_far(score);
    // Most scores lie well within their cap. Either branch gives those the same bits.
    if (__builtin_expect(any(far), 0)) {
      ATTNFUSE_UNROLL for (Floats& score : *strip) score = cap(score);
    } else {
      ATTNFUSE_UNROLL for (Floats& score : *strip) score = cap.near(score);
    }
  }
}

// The scores of one query tile against keys of one block. `data` has room for a whole block.
struct ScoreBlock {
  const Call& call;
  const Survey& survey;
  const QueryTile& tile;
  KeyRange keys;
  Strip* data;
  float* staging;

  void ask_for_terms(Prefetcher& ahead) const {
    for (int n = 0; n < survey.terms(); ++n) {
      if (!survey.matters(n, tile, keys)) continue;
      const View& term = survey.term(n);
      const int rows = tile.shares_row(term) ? 1 : tile.count;
      for (int lane = 0; lane < rows; ++lane) {
        ahead.add(term, tile.row(term, lane, 0, keys.begin), keys.size());
      }
    }
  }

  // Whether `add_biases_and_hide` has anything to do.
  bool is_biased_or_hidden() const {
    for (int n = 0; n < survey.terms(); ++n) {
      if (survey.matters(n, tile, keys)) return true;
    }
    return call.alibi.data || (keys & tile.seen_by_all).size() < keys.size();
  }

  // Zeroes whatever lies where a resetting mask is False.
  void reset() const {
    if (call.reset_after < 0 || !survey.matters(call.bias_count, tile, keys)) return;
    combine(call.mask, [](Floats score, Floats keep) { return keep != 0 ? score : 0; });
  }

  void add_biases_and_hide() const {
    for (int n = 0; n < call.bias_count; ++n) {
      if (n == call.reset_after) reset();
      if (!survey.matters(n, tile, keys)) continue;
      combine(call.biases[n], [](Floats score, Floats bias) { return score + bias; });
    }
    if (call.alibi.data) add_alibi();
    if (call.mask.data && call.reset_after < 0 && survey.matters(call.bias_count, tile, keys)) {
      combine(call.mask, [](Floats score, Floats keep) { return keep != 0 ? score : -kInfinity; });
    }
    // Only the edges of the band hold keys that some lanes see and others don't.
    const int64_t interior = min(max(tile.seen_by_all.begin, keys.begin), keys.end);
    hide_outside_band({keys.begin, interior});
    hide_outside_band({max(interior, tile.seen_by_all.end), keys.end});
  }

 private:
  template <class Change>
  ATTNFUSE_INLINE void update(KeyRange range, Change change) const {
    Strip* scores = data + (range.begin - keys.begin);
    for (int64_t key = range.begin; key < range.end; ++key, ++scores) {
      ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        (*scores)[v] = change((*scores)[v], key, v);
      }
    }
  }

  // Combines each score with its element of a [batch, head, query, key] view.
  template <class Combine>
  void combine(const View& term, Combine with) const {
    if (tile.shares_row(term)) {
      read_row(term, tile.row(term, 0, 0, keys.begin), keys.size(), staging);
      update(keys, [with, row = staging, first = keys.begin](Floats score, int32_t key, int) {
        return with(score, splat(row[key - first]));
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
    update(keys, [&](Floats score, int32_t key, int v) {
      return score - slopes[v] * tile.distance(v, key);
    });
  }

  void hide_outside_band(KeyRange range) const {
    update(range, [&](Floats score, int32_t key, int v) {
      return (tile.begin[v] <= key) & (tile.end[v] > key) ? score : -kInfinity;
    });
  }
};

}  // namespace
}  // namespace attnfuse
