// The new tensors that a call returns.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "bound_call.h"

namespace attnfuse {

// Up to four sizes, each named by a letter of "bhsd".
struct Shape {
  std::string_view axes;
  std::array<int64_t, 4> sizes;

  static Shape of(py::handle tensor, std::string_view axes) {
    Shape shape = {axes, {}};
    std::ranges::copy(TorchTensor(tensor).sizes().first(axes.size()), shape.sizes.begin());
    return shape;
  }

  int64_t& operator[](char axis) { return sizes[axes.find(axis)]; }

  Shape reordered(std::string_view other_axes) {
    Shape shape = {other_axes, {}};
    for (char axis : other_axes) shape[axis] = (*this)[axis];
    return shape;
  }

  // Those of a dense tensor whose axes lie in memory in this order, slowest first.
  std::array<int64_t, 4> strides(std::string_view order) const {
    std::array<int64_t, 4> strides;
    uint64_t step = 1;  // If this wraps around, torch refuses the sizes.
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      const size_t n = axes.find(*axis);
      strides[n] = step;
      step *= std::max<int64_t>(sizes[n], 1);
    }
    return strides;
  }
};

// A new, dense tensor. `order` is a memory order from the `Problem`, or None for a contiguous one.
class Output {
 public:
  Output(const Shape& shape, DType dtype, py::handle order = Py_None)
      : tensor_({shape.sizes.data(), shape.axes.size()},
                shape.strides(order.is_none() ? shape.axes : order.cast<std::string_view>()).data(),
                code_of(dtype)),
        view(to_view(tensor_, shape.axes)) {
    for (int64_t size : tensor_.sizes()) bytes_ *= size;
    prefer_huge_pages();
  }

  py::object to_python() const { return tensor_.to_python(); }
  void fill_with_zeros() const { std::fill_n(view.data, bytes_, 0); }
  void fill(float value) const {
    std::fill_n(reinterpret_cast<float*>(view.data), bytes_ / sizeof(float), value);
  }

 private:
  // Faulting a large tensor in by small pages costs a short call several percent.
  void prefer_huge_pages() const {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    const uintptr_t first = (begin + kHugePage - 1) & -kHugePage,
                    end = (begin + bytes_) & -kHugePage;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  }

  const TorchTensor tensor_;
  int64_t bytes_ = tensor_.element_size();

 public:
  const View view;
};

}  // namespace attnfuse
