// Asks for rows ahead of time. The hardware can't guess them: tiles touch many short rows.
#pragma once

#include "abi.h"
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

// Runs of evenly spaced rows, to be asked for at an even pace over a whole task.
class Lookahead {
 public:
  void clear() { next_ = count_ = bytes_ = 0; }

  // `rows` rows of the view, along its axis of positions.
  void add(const View& view, const char* first, int64_t rows, int64_t elements) {
    if (count_ == kCapacity || view.strides[3] > kCacheLine || rows <= 0) return;
    runs_[count_++] = {first, view.strides[2], rows, elements * view.strides[3]};
    bytes_ += rows * elements * view.strides[3];
  }

  void spread_over(int64_t steps) { bytes_per_step_ = ceil_div(bytes_, max<int64_t>(steps, 1)); }

  ATTNFUSE_INLINE void step() {
    for (int64_t bytes = 0; bytes < bytes_per_step_ && next_ < count_;) {
      Run& run = runs_[next_];
      prefetch(run.data, run.bytes);
      bytes += run.bytes, run.data += run.stride;
      next_ += --run.rows == 0;
    }
  }

 private:
  static constexpr int kCapacity = 32;

  struct Run {
    const char* data;
    int64_t stride, rows, bytes;
  };
  Run runs_[kCapacity];
  int64_t next_ = 0, count_ = 0, bytes_ = 0, bytes_per_step_ = 0;
};

// Rows to ask for a few at a time, between the register tiles of a product. Asking for all at once
// would fill the miss buffers, and stall just as long as reading them does.
class Prefetcher {
 public:
  // These two are for what the next block needs.
  void clear() { next_ = count_ = 0; }
  void add(const View& view, const char* row, int64_t elements) {
    if (count_ == kCapacity || view.strides[3] > kCacheLine) return;
    rows_[count_++] = {row, elements * view.strides[3]};
  }

  ATTNFUSE_INLINE void step() {
    for (int64_t bytes = 0; bytes < kBytesPerStep && next_ < count_;
         bytes += rows_[next_++].bytes) {
      prefetch(rows_[next_].data, rows_[next_].bytes);
    }
    later.step();
  }

  // What this task writes at its end, and what the next one starts with. A short task would
  // otherwise spend as long waiting for those as it does on its products.
  Lookahead later;

 private:
  static constexpr int kCapacity = 256;
  static constexpr int64_t kBytesPerStep = kLanes * kCacheLine;

  struct Row {
    const char* data;
    int64_t bytes;
  };
  Row rows_[kCapacity];
  int next_ = 0, count_ = 0;
};

}  // namespace
}  // namespace attnfuse
