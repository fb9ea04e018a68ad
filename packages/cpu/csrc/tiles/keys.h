// Blocks of keys, and how to find and read their rows, paged or not.
#pragma once

#include "../abi.h"
#include "../products/gemm.h"
#include "../vectors/formats.h"
#include "../vectors/prefetch.h"

namespace attnfuse {
namespace {

// Whole register tiles and whole vectors. Blocks start at multiples of it.
constexpr int64_t kBlockKeys = 96;
// Work within a block starts at a multiple of this: where a dropout draw and a packed word start.
constexpr int64_t kKeyAlignment = 4;

struct KeyRange {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  KeyRange operator&(KeyRange other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
  // The least range that holds both.
  KeyRange operator|(KeyRange other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {min(begin, other.begin), max(end, other.end)};
  }

  // The part of this range in the block that holds `key`.
  KeyRange block_at(int64_t key) const {
    const int64_t first = key - key % kBlockKeys;
    return *this & KeyRange{first, first + kBlockKeys};
  }
};

// Some keys of one KV head of one sequence.
struct Block {
  int64_t batch, kv_head;
  KeyRange keys;
};

// The keys or the values of one KV head of one sequence.
struct HeadRows {
  const Call& call;
  const View& view;
  int64_t batch, kv_head;

  // Calls `use(n, row, count)` for each run of evenly spaced rows. n counts from the range's start.
  template <class Use>
  ATTNFUSE_INLINE void for_each_run(KeyRange keys, Use use) const {
    const int64_t start = call.sequences[batch].kv_start;
    for (int64_t key = keys.begin; key < keys.end;) {
      char* row = address(view, batch, kv_head, start + key);
      int64_t run_end = keys.end;
      if (call.page_table.data) {
        const int64_t index = (start + key) / call.page_size;
        const int64_t first = index * call.page_size - start;
        row = address(view, load<int64_t>(address(call.page_table, batch, 0, index)), kv_head,
                      key - first);
        run_end = min(run_end, first + call.page_size);
      }
      use(key - keys.begin, row, run_end - key);
      key = run_end;
    }
  }

  // Calls `use(n, row)` for the nth row of the range.
  template <class Use>
  ATTNFUSE_INLINE void for_each(KeyRange keys, Use use) const {
    for_each_run(keys, [&](int64_t first, char* row, int64_t count) ATTNFUSE_INLINED {
      for (int64_t n = first; n < first + count; ++n, row += view.strides[2]) use(n, row);
    });
  }

  void prefetch_rows(KeyRange keys, int64_t dims, auto& queue) const {
    for_each_run(keys,
                 [&](int64_t, char* row, int64_t count) { queue.add(view, row, count, dims); });
  }

  // The rows in place, if `read` would only copy them, in whole multiples of `words`. Else null.
  template <class Format>
  Rows in_place(KeyRange keys, int64_t dims, int words) const {
    if (call.page_table.data || !is_readable_in_place<Format>(view, dims, words) ||
        view.strides[2] % 4) {
      return {};
    }
    const char* first = address(view, batch, kv_head, call.sequences[batch].kv_start + keys.begin);
    return {reinterpret_cast<const float*>(first), view.strides[2] / 4};
  }

  // Copies the range, for a sum over its dims.
  template <class Format = Float32Format>
  void read(KeyRange keys, int64_t dims, float* to, int64_t pitch) const {
    if (view.scales) return read_scaled(keys, dims, to, pitch);
    for_each(keys, [=, view = view](int64_t n, const char* row) {
      Format::read(view, row, dims, to + n * pitch);
    });
  }

  // Copies the range, for a sum over its keys.
  template <class Format>
  void read_across(KeyRange keys, int64_t dims, float* to, int64_t pitch) const {
    if (view.scales) return read_scaled(keys, dims, to, pitch);
    const char* rows[Format::kDepth] = {};
    for_each(keys, [&, view = view](uint64_t n, const char* row) {
      rows[Format::kDepth - 1] = nullptr;
      rows[n % Format::kDepth] = row;
      if (rows[Format::kDepth - 1] || int64_t(n) + 1 == keys.size()) {
        Format::read_across(view, rows, dims, to + n / Format::kDepth * pitch);
      }
    });
  }

  HeadRows scales() const { return {call, *view.scales, batch, kv_head}; }

  // One vector of the center, from `dim` on. Zeros follow the last of its `dims`.
  ATTNFUSE_INLINE Floats center_at(int64_t dim, int64_t dims) const {
    float values[kLanes];
    read_as<Float32>(address(*view.center, batch, kv_head, 0, dim), view.center->strides[3],
                     min<int64_t>(dims - dim, kLanes), values);
    return load<Floats>(values);
  }

 private:
  // Always as float32.
  __attribute__((noinline)) void read_scaled(KeyRange keys, int64_t dims, float* to,
                                             int64_t pitch) const {
    if (dims == 0) return;
    // Each scale is parked in the first element of its output row.
    scales().for_each(keys,
                      [=](int64_t n, const char* scale) { to[n * pitch] = load<float>(scale); });
    for_each(keys, [&](int64_t n, const char* row) {
      read_scaled_row(view, row, to[n * pitch], dims, to + n * pitch);
    });
    if (!view.center) return;
    scales().for_each(keys, [&](int64_t n, const char* scale) {
      if (!(load<float>(scale) < 0)) return;
      float* const row = to + n * pitch;
      for (int64_t dim = 0; dim < dims; dim += kLanes) {
        store(row + dim, load<Floats>(row + dim) + center_at(dim, dims));
      }
    });
  }
};

}  // namespace
}  // namespace attnfuse
