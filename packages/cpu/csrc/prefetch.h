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

// Rows to ask for a few at a time, between the register tiles of a product. Asking for all at once
// would fill the miss buffers, and stall just as long as reading them does.
class Prefetcher {
 public:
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
  }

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
