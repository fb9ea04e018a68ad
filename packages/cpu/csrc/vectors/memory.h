// The kernel's working memory.
#pragma once

#include <stddef.h>

#include "simd.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace attnfuse {
namespace {

// Hands out cache-line-aligned pieces of one thread's scratch. With no base it only counts.
class Arena {
 public:
  explicit Arena(char* base) : base_(base) {}

  template <class T>
  T* take(int64_t count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), kCacheLine);
    fence_from(offset + count * sizeof(T));
    return base_ ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }
  size_t used() const { return used_; }

#if defined(__SANITIZE_ADDRESS__)
  ~Arena() { ASAN_UNPOISON_MEMORY_REGION(base_, base_ ? used_ : 0); }

 private:
  // Without a gap, running from one piece into the next would go unnoticed.
  void fence_from(size_t end) {
    used_ += 4 * kCacheLine;
    if (base_) ASAN_POISON_MEMORY_REGION(base_ + end, used_ - end);
  }
#else
 private:
  void fence_from(size_t) {}
#endif

  char* base_;
  size_t used_ = 0;
};

// Zeroed memory that the tasks of one call share.
template <class T>
class Shared {
 public:
  explicit Shared(int64_t count) : data_(count ? new T[count]() : nullptr) {}
  Shared(const Shared&) = delete;
  ~Shared() { delete[] data_; }

  T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* const data_;
};

}  // namespace
}  // namespace attnfuse
