// Software prefetching. Tiles touch many short rows, which the hardware can't predict.
#pragma once

#include "../abi.h"
#include "simd.h"

namespace attnfuse {
namespace {

// A Zen 3 core reaches its full bandwidth only on this many streams at once, each tens of KiB long.
constexpr int kStreams = 4;

ATTNFUSE_INLINE void prefetch(const char* from, int64_t bytes) {
  for (const char* line = from; line < from + bytes; line += kCacheLine) {
    __builtin_prefetch(line, 0, 2);
    asm volatile("");  // GCC deletes a loop that only prefetches.
  }
}

// Rows to prefetch at an even pace, during products that take a known number of multiply-adds.
// Prefetching all at once would fill the miss buffers, and stall as long as reading them does.
template <int kCapacity>
class RowQueue {
 public:
  void clear() { next_ = count_ = bytes_ = credit_ = 0; }

  // `rows` rows of the view, along its axis of positions.
  void add(const View& view, const char* first, int64_t rows, int64_t elements) {
    if (count_ == kCapacity || view.strides[3] > kCacheLine || rows <= 0) return;
    runs_[count_++] = {first, view.strides[2], rows, elements * view.strides[3]};
    bytes_ += rows * elements * view.strides[3];
  }

  // `work` counts multiply-adds of whole vectors.
  void spread_over(int64_t work) { rate_ = bytes_ * kUnit / max<int64_t>(work, 1) + 1; }

  // How much work to do between two steps, for each to ask for about this many bytes.
  int64_t work_for(int64_t bytes) const { return bytes * kUnit / rate_; }

  ATTNFUSE_INLINE void step(int64_t work) {
    if (next_ == count_) return;
    for (credit_ += work * rate_; credit_ > 0 && next_ < count_;) {
      Run& run = runs_[next_];
      prefetch(run.data, run.bytes);
      credit_ -= run.bytes * kUnit, run.data += run.stride;
      next_ += --run.rows == 0;
    }
  }

 private:
  static constexpr int64_t kUnit = 256;  // Rates are in these parts of a byte.

  struct Run {
    const char* data;
    int64_t stride, rows, bytes;
  };
  Run runs_[kCapacity];
  int64_t next_ = 0, count_ = 0, bytes_ = 0, rate_ = 1, credit_ = 0;
};

struct Prefetcher {
  // Call this once `soon` has its rows.
  void spread_over(int64_t work) {
    soon.spread_over(work);
    work_per_step = soon.work_for(8 * kCacheLine);
  }

  ATTNFUSE_INLINE void step(int64_t work) { soon.step(work), later.step(work); }

  // The terms of this block of scores, and the next block of keys and values.
  RowQueue<256> soon;
  // What this task writes at its end, and what the next one starts with. A short task would
  // otherwise spend as long waiting for those as it does on its products.
  RowQueue<32> later;
  int64_t work_per_step = kUnbounded;
};

}  // namespace
}  // namespace attnfuse
