// The kernel's working memory.
#pragma once

#include <stddef.h>

#include "simd.h"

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
    return base_ ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }
  size_t used() const { return used_; }

 private:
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
