// A copy of some of a tensor's bytes, which tells later whether they have changed.
//
// A version counter can't: inference tensors have none, and `.data` and NumPy write past it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "description.h"

namespace attnfuse {

class Snapshot {
 public:
  // Copies these ranges of bytes, which count from the first element and may overrun the last.
  // `edges` is a contiguous int64 vector of each range's begin and end.
  Snapshot(py::handle tensor, py::handle edges) : layout_(layout_of(tensor)) {
    if (layout_.empty()) throw py::value_error("attnfuse expected a dense CPU tensor");
    const TorchTensor x(tensor), bounds(edges);
    const int64_t size = extent(x), count = bounds.sizes()[0];
    const auto* edge = reinterpret_cast<const int64_t*>(bounds.data());
    const char* data = x.data();
    for (int64_t n = 0; n + 1 < count; n += 2) {
      const int64_t end = std::min(edge[n + 1], size);
      for (int64_t begin = std::max<int64_t>(edge[n], 0); begin < end; begin += kLongestRange) {
        const Range range{begin, std::min(end - begin, kLongestRange), bytes_.size()};
        bytes_.insert(bytes_.end(), data + begin, data + begin + range.size);
        ranges_.push_back(range);
      }
    }
  }

  // Whether a tensor, which may be another one, has the same layout and those same bytes.
  bool matches(py::handle tensor) const {
    if (layout_of(tensor) != layout_) return false;
    Comparison job{*this, TorchTensor(tensor).data()};
    const int64_t count = ranges_.size();
    if (bytes_.size() < kLeastShared) {
      compare(0, count, &job);
    } else if (TorchAbi::get().parallel_for(0, count, 1, compare, &job) != 0) {
      throw std::runtime_error("attnfuse could not run on torch's threads");
    }
    return job.is_same;
  }

 private:
  struct Range {
    int64_t begin, size;
    size_t copy;  // where it starts in `bytes_`
  };
  struct Comparison {
    const Snapshot& snapshot;
    const char* data;
    std::atomic<bool> is_same = true;
  };
  static constexpr int64_t kLongestRange = 1 << 16;  // So that threads can share a long one.
  static constexpr size_t kLeastShared = 1 << 17;    // Fewer bytes would not repay waking them.
  static constexpr int64_t kAhead = 8, kLine = 64, kMostPrefetched = 8 * kLine;

  static void compare(int64_t first, int64_t end, void* context) {
    auto& job = *static_cast<Comparison*>(context);
    const auto& ranges = job.snapshot.ranges_;
    for (int64_t n = first; n < end; ++n) {
      // Rows of a large matrix lie on different pages, where the CPU does not look ahead.
      const Range &range = ranges[n], &later = ranges[std::min(n + kAhead, end - 1)];
      for (int64_t at = 0; at < std::min(later.size, kMostPrefetched); at += kLine)
        __builtin_prefetch(job.data + later.begin + at);
      if (std::memcmp(job.data + range.begin, &job.snapshot.bytes_[range.copy], range.size) != 0) {
        job.is_same = false;
        return;
      }
    }
  }

  // The dtype, sizes and strides. Empty unless it is a dense CPU tensor that has its memory.
  static std::vector<int64_t> layout_of(py::handle tensor) {
    const TorchTensor x(tensor);
    if (x.device_type() != TorchAbi::get().cpu || !x.is_dense() || !x.holds_its_elements())
      return {};
    std::vector<int64_t> layout(x.sizes().begin(), x.sizes().end());
    layout.insert(layout.end(), x.strides(), x.strides() + x.sizes().size());
    layout.push_back(x.dtype());
    return layout;
  }

  // In bytes, from the first element to the end of the last.
  static int64_t extent(const TorchTensor& x) {
    int64_t last = 0;
    for (size_t n = 0; n < x.sizes().size(); ++n) {
      if (x.sizes()[n] == 0) return 0;
      last += (x.sizes()[n] - 1) * x.strides()[n];
    }
    return (last + 1) * x.element_size();
  }

  std::vector<int64_t> layout_;
  std::vector<Range> ranges_;
  std::vector<char> bytes_;
};

}  // namespace attnfuse
