// One step of a cache, in the three stages of attnfuse_ops/cache/step.py.
#pragma once

#include "../binding/torch_pool.h"
#include "pages.h"
#include "storage.h"

namespace attnfuse {
namespace {

class CacheStep {
 public:
  // `problem` has the lengths of the new tokens alone.
  CacheStep(py::tuple problem, py::tuple tensors, py::tuple store, py::handle programs)
      : problem(problem),
        tensors(tensors),
        bound(problem, tensors, programs),
        kept_alive_(py::make_tuple(store, programs)),
        cache_(store) {
    // A call with no queries has not read its sequences.
    if (!bound.call.batch)
      bound.read_sequences(tensors, ATTNFUSE_FIELD(problem, batch).cast<int>());
  }

  // Works out where the tokens go, and changes nothing. False if the step breaks any rule.
  bool place(const View& slots, int64_t limit, bool renumbers, std::vector<int64_t> promised) {
    if (!cache_.has_dense_rows()) return false;
    std::vector<bool> is_named(slots.data ? cache_.batch : 0);
    for (const Sequence& given : bound.sequences) {
      const int64_t slot = slots.data ? BoundCall::integer_at(slots, rows_.size()) : rows_.size();
      if (slot < 0 || slot >= cache_.batch || (slots.data && is_named[slot])) return false;
      if (slots.data) is_named[slot] = true;
      const int64_t length = Cache::at(cache_.lengths, slot);
      if (length < 0 || length > limit - given.kv_len || !is_in_view(slot, given)) return false;
      const int64_t start = cache_.held(slot), end = start + given.kv_len;
      if (end > cache_.width * cache_.page_size) return false;
      rows_.push_back({slot, start, end, renumbers ? length - start : 0});
      width_ = max(width_, cache_.pages_for(rows_.back().lead + end));
    }
    if (!cache_.table.data && !slots.data) return true;

    table_.resize(rows_.size() * width_);
    for (size_t b = 0; b < rows_.size(); ++b) {
      Extension& row = rows_[b];
      row.pages = table_.data() + b * width_ + row.lead / cache_.page_size;
      if (!cache_.table.data) row.pages[0] = row.slot;
      for (int64_t n = 0; cache_.table.data && n < cache_.pages_for(row.start); ++n) {
        row.pages[n] = Cache::at(cache_.table, row.slot, n);
        if (row.pages[n] < 0 || row.pages[n] > cache_.pages) return false;
      }
    }
    return !cache_.table.data || claim_pages(cache_, rows_, std::move(promised), fresh_pages);
  }

  // Puts the tokens past the ends of their sequences, and turns `bound` into a call over the cache.
  void write() {
    Call& call = bound.call;
    const int64_t tasks = rows_.size() * call.kv_heads;
    center_pitch_ = cache_.centers.data ? round_up(call.head_dim, kLanes) : 0;
    centers_.resize(tasks * center_pitch_);
    const auto write_heads = [](int64_t first, int64_t end, void* step) {
      static_cast<CacheStep*>(step)->write_heads(first, end);
    };
    if (tasks * call.max_kv_len * call.head_dim < kLeastSharedElements) {
      write_heads(0, tasks, this);
    } else if (py::gil_scoped_release released;
               TorchAbi::get().parallel_for(0, tasks, 1, write_heads, this) != 0) {
      throw std::bad_alloc();
    }

    call.k = cache_.keys, call.v = cache_.values, call.longest_kv = 0;
    if (center_pitch_) {
      const int64_t bytes = center_pitch_ * sizeof(float);
      bound.k_center = {
          (char*)centers_.data(), DType::kFloat32, {call.kv_heads * bytes, bytes, 0, 4}};
      call.k.center = &bound.k_center;
    }
    if (!table_.empty()) {
      call.page_table = {(char*)table_.data(), DType::kInt64, {width_ * 8, 0, 8}};
      call.page_size = cache_.page_size;
    }
    for (size_t b = 0; b < rows_.size(); ++b) {
      bound.sequences[b].kv_start = 0, bound.sequences[b].kv_len = rows_[b].lead + rows_[b].end;
      call.longest_kv = max(call.longest_kv, bound.sequences[b].kv_len);
    }
  }

  // Makes the tokens count. Pages that no window reaches any more leave the front of the table.
  void commit() const {
    for (const Extension& row : rows_) {
      if (row.end == row.start) continue;
      const int64_t size = cache_.page_size;
      const int64_t gone =
          cache_.dropped.data ? max<int64_t>(row.start - cache_.reach, 0) / size : 0;
      for (int64_t n = gone; cache_.table.data && n < cache_.pages_for(row.end); ++n)
        Cache::at(cache_.table, row.slot, n - gone) = row.pages[n];
      if (gone)
        Cache::at(cache_.dropped, row.slot) = (cache_.pages_dropped(row.slot) + gone) * size;
      Cache::at(cache_.lengths, row.slot) += row.end - row.start;
    }
  }

  const py::tuple problem, tensors;
  BoundCall bound;
  std::vector<int64_t> fresh_pages;  // They look free until it commits.

 private:
  static constexpr int64_t kLeastSharedElements = 1 << 15;  // Fewer would not repay waking threads.

  // Whether the window behind the sequence's first query is still there.
  bool is_in_view(int64_t slot, const Sequence& given) const {
    const int64_t dropped = cache_.dropped.data ? Cache::at(cache_.dropped, slot) : 0;
    const int64_t length = Cache::at(cache_.lengths, slot);
    if (dropped < 0 || dropped > length) return false;
    const int64_t diagonal = bound.call.bottom_right ? length + given.kv_len - given.q_len : 0;
    return !dropped || !given.q_len || diagonal - dropped >= cache_.window;
  }

  // Each task is one head of one sequence.
  void write_heads(int64_t first, int64_t end) {
    const Call& call = bound.call;
    std::vector<float> scratch(3 * round_up(max(call.head_dim, call.v_head_dim), kLanes));
    for (int64_t task = first; task < end; ++task) {
      const int64_t b = task / call.kv_heads, head = task % call.kv_heads, size = cache_.page_size;
      const Extension& row = rows_[b];
      const char* k = address(call.k, b, head, bound.sequences[b].kv_start);
      const char* v = address(call.v, b, head, bound.sequences[b].kv_start);
      float* const center = center_pitch_ ? &centers_[task * center_pitch_] : nullptr;
      if (center) {
        char* const kept = address(cache_.centers, row.slot, head);
        if (row.start == 0 && row.end) {  // An empty sequence's center does not count yet.
          find_center(call.k, k, row.end, call.head_dim, scratch.data(), kept);
        }
        read_row(cache_.centers, kept, call.head_dim, center);
      }
      for (int64_t n = 0; row.shared_page >= 0 && n < row.start % size; ++n) {
        const Place from = {row.shared_page, head, n}, to = {row.pages[row.start / size], head, n};
        copy_token(cache_.keys, call.head_dim, from, to);
        copy_token(cache_.values, call.v_head_dim, from, to);
      }
      for (int64_t n = row.start; n < row.end;
           ++n, k += call.k.strides[2], v += call.v.strides[2]) {
        const Place place = {row.pages ? row.pages[n / size] : row.slot, head, n % size};
        store_token(call.k, k, center, call.head_dim, scratch.data(), cache_.keys, place);
        store_token(call.v, v, nullptr, call.v_head_dim, scratch.data(), cache_.values, place);
      }
    }
  }

  const py::tuple kept_alive_;
  const Cache cache_;
  std::vector<Extension> rows_;
  std::vector<int64_t> table_;  // `width_` entries for each row, unless sequence b has page b
  std::vector<float> centers_;  // those of the rows, padded with zeros
  int64_t width_ = 1, center_pitch_ = 0;
};

}  // namespace
}  // namespace attnfuse
