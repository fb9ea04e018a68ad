// A tile of queries, one in each vector lane: their heads, positions and visible keys.
//
// Scores are held transposed, as one `Strip` per key. Softmax then needs no reduction across lanes.
#pragma once

#include "../abi.h"
#include "../products/gemm.h"
#include "../vectors/rows.h"
#include "keys.h"
#include "sparse_rows.h"

namespace attnfuse {
namespace {

using IntStrip = Ints[kTileVectors];

// The queries of one KV head are numbered with the query head running fastest. Heads that share
// keys then share a tile, which also spans fewer positions and so wastes less at a causal edge.
struct QueryTile {
  int64_t batch;
  // Only the first `vectors` of each strip are in use. In the last of them, lanes past `count`
  // repeat the last query, so that they need no special care.
  int count, vectors;
  IntStrip head, position;
  IntStrip diagonal;
  IntStrip begin, end;  // each lane's visible keys
  KeyRange seen_by_any, seen_by_all;
  SparseRows sparse;

  void assign(const Call& call, int64_t batch_index, int64_t kv_head, int64_t first_query) {
    const Sequence& sequence = call.sequences[batch_index];
    const int64_t group = call.group;
    batch = batch_index;
    count = min<int64_t>(kTileWidth, sequence.q_len * group - first_query);
    vectors = ceil_div(count, kLanes);
    if (group == 1) {
      for (int v = 0; v < vectors; ++v) {
        head[v] = Ints{} + int32_t(kv_head);
        position[v] = int32_t(first_query) + min(lane_numbers() + v * kLanes, Ints{} + (count - 1));
      }
    } else {
      int64_t i = first_query / group, member = first_query % group;
      for (int lane = 0; lane < vectors * kLanes; ++lane) {
        at(head, lane) = kv_head * group + member;
        at(position, lane) = i;
        if (lane + 1 < count && ++member == group) member = 0, ++i;
      }
    }

    // No length is above 2^30, so in this order nothing overflows.
    const int32_t offset = call.bottom_right ? sequence.kv_len - sequence.q_len : 0;
    const auto bound = [](int64_t keys) { return Ints{} + int32_t(min<int64_t>(keys, 1 << 30)); };
    const Ints keys = bound(sequence.kv_len), left = bound(call.left), right = bound(call.right);
    for (int v = 0; v < vectors; ++v) {
      diagonal[v] = position[v] + offset;
      begin[v] = min(max(diagonal[v], left) - left, keys);
      end[v] = max(keys - (max(keys - 1 - diagonal[v], right) - right), Ints{});
    }
    seen_by_any = {at(begin, 0), at(end, count - 1)};
    seen_by_all = {at(begin, count - 1), at(end, 0)};

    sparse.clear();
    for (int lane = 0; call.sparse_queries.data && lane < vectors * kLanes; ++lane) {
      sparse.add(call, lane, row(call.sparse_queries, lane));
    }
  }

  // How far a key lies from each lane's diagonal.
  Floats distance(int v, int32_t key) const {
    return abs(__builtin_convertvector(diagonal[v] - key, Floats));
  }

  // The keys of a block that the tile works on.
  KeyRange keys_in(KeyRange block) const {
    const KeyRange seen = sparse.trimmed(block & seen_by_any);
    if (seen.empty()) return {block.begin, block.begin};
    return block & KeyRange{seen.begin - seen.begin % kKeyAlignment, seen.end};
  }

  // A lane's row in a view indexed by [batch, head, position]. Only q and the outputs are packed.
  char* row(const View& view, int lane, int64_t start = 0, int64_t column = 0) const {
    return address(view, batch, at(head, lane), start + at(position, lane), column);
  }

  // Whether every lane has the same row in the view.
  bool shares_row(const View& view) const {
    const auto same = [&](const IntStrip& x) { return at(x, 0) == at(x, count - 1); };
    const bool one_head = same(head) && (count == 1 || at(head, 0) == at(head, 1));
    return (view.strides[1] == 0 || one_head) && (view.strides[2] == 0 || same(position));
  }

  // One value for each lane, from a float32 view indexed by [batch, head, position].
  void read_each(const View& view, Strip& to, int64_t start = 0) const {
    for (int lane = 0; lane < vectors * kLanes; ++lane) {
      floats(&to)[lane] = load<float>(row(view, lane, start));
    }
  }

  void write_each(const Strip& from, const View& view, int64_t start) const {
    for (int lane = 0; lane < count; ++lane) {
      store(row(view, lane, start), from[lane / kLanes][lane % kLanes]);
    }
  }

  // Reads `columns` of each lane's row, and calls `use(word, vector, values)` with the transpose,
  // zero-padded to whole vectors. `staging` holds kLanes such padded rows.
  template <class Format = Float32Format, class Use>
  ATTNFUSE_INLINE void read_transposed(const View& view, int64_t start, int64_t first_column,
                                       int64_t columns, float* staging, Use use) const {
    const int64_t pitch = round_up(words_of<Format>(columns), kLanes);
    const bool in_place = is_readable_in_place<Format>(view, columns, kLanes);
    for (int v = 0; v < vectors; ++v) {
      const char* rows[kLanes];
      for (int n = 0; n < kLanes; ++n) {
        if (v * kLanes + n >= count) {
          rows[n] = rows[n - 1];
          continue;
        }
        rows[n] = row(view, v * kLanes + n, start, first_column);
        if (in_place) continue;
        Format::read(view, rows[n], columns, staging + n * pitch);
        rows[n] = reinterpret_cast<const char*>(staging + n * pitch);
      }
      for (int64_t column = 0; column < pitch; column += kLanes) {
        Floats square[kLanes];
        ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) {
          square[n] = load<Floats>(rows[n] + column * sizeof(float));
        }
        transpose(square);
        ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) use(column + n, v, square[n]);
      }
    }
  }

  // The reverse: calls `use(lane, values)` for each real lane, with its `from[column]`.
  template <class Use>
  ATTNFUSE_INLINE void for_each_row(const Strip* from, int64_t columns, float* staging,
                                    Use use) const {
    const int64_t pitch = round_up(columns, kLanes);
    for (int v = 0; v * kLanes < count; ++v) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        Floats square[kLanes];
        ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) square[n] = from[column + n][v];
        transpose(square);
        ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) {
          store(staging + n * pitch + column, square[n]);
        }
      }
      for (int n = 0; n < min(kLanes, count - v * kLanes); ++n) {
        use(v * kLanes + n, staging + n * pitch);
      }
    }
  }

  // Adds to a float32 view. Lanes that share a row are summed as a tree first, for accuracy.
  void add_transposed(const Strip* from, int64_t first_column, int64_t columns, float* staging,
                      const View& view, int64_t start) const {
    const auto add = [&](int lane, const float* values) {
      add_row(view, values, 1, columns, row(view, lane, start, first_column));
    };
    if (!shares_row(view)) return for_each_row(from, columns, staging, add);
    IntStrip is_real;
    for (int lane = 0; lane < kTileWidth; ++lane) at(is_real, lane) = lane < count;
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes] = {};
      for (int n = 0; n < kLanes; ++n) {
        for (int v = 0; v < vectors; ++v) square[n] += is_real[v] ? from[column + n][v] : 0;
      }
      store(staging + column, sum_each(square));
    }
    add(0, staging);
  }

  static int32_t& at(IntStrip& x, int lane) { return reinterpret_cast<int32_t*>(x)[lane]; }
  static int32_t at(const IntStrip& x, int lane) {
    return reinterpret_cast<const int32_t*>(x)[lane];
  }
};

// Floats of staging that serve every transpose of a call.
inline int64_t staging_size(const Call& call, int64_t block_keys) {
  return kLanes * round_up(max(block_keys, max(call.head_dim, call.v_head_dim)), kLanes);
}

}  // namespace
}  // namespace attnfuse
