// Forward's two new tensors.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bound_call.h"

namespace attnfuse {

// A new, contiguous tensor.
class Output {
 public:
  Output(std::span<const int64_t> sizes, DType dtype)
      : tensor_(sizes, contiguous(sizes).data(), code_of(dtype)), elements_(1) {
    for (int64_t size : sizes) elements_ *= size;
    prefer_huge_pages();
  }

  const TorchTensor& tensor() const { return tensor_; }
  void fill_with_zeros() { std::fill_n(tensor_.data(), elements_ * tensor_.element_size(), 0); }
  void fill(float value) {
    std::fill_n(reinterpret_cast<float*>(tensor_.data()), elements_, value);
  }

 private:
  static std::array<int64_t, 4> contiguous(std::span<const int64_t> sizes) {
    std::array<int64_t, 4> strides;
    uint64_t step = 1;  // If this wraps around, torch refuses the sizes.
    for (size_t n = sizes.size(); n-- > 0; step *= std::max<int64_t>(sizes[n], 1))
      strides[n] = step;
    return strides;
  }

  // Faulting a large tensor in by small pages costs a short call several percent.
  void prefer_huge_pages() const {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto begin = reinterpret_cast<uintptr_t>(tensor_.data());
    const uintptr_t first = (begin + kHugePage - 1) & -kHugePage;
    const uintptr_t end = (begin + elements_ * tensor_.element_size()) & -kHugePage;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  }

  const TorchTensor tensor_;
  int64_t elements_;
};

// Allocates `out` and `lse`, and points the call at them.
inline py::tuple bind_new_outputs(BoundCall& bound, const TorchTensor& q, bool has_padding_rows) {
  const std::string& layout = bound.layout;
  std::array<int64_t, 4> out_sizes, lse_sizes;
  std::ranges::copy(q.sizes().first(layout.size()), out_sizes.begin());
  out_sizes[layout.size() - 1] = bound.call.v_head_dim;
  const std::string_view lse_axes = std::string_view("bhs").substr(4 - layout.size());
  for (size_t n = 0; n < lse_axes.size(); ++n) lse_sizes[n] = out_sizes[layout.find(lse_axes[n])];

  Output out({out_sizes.data(), layout.size()}, bound.call.q.dtype);
  Output lse({lse_sizes.data(), lse_axes.size()}, DType::kFloat32);
  if (has_padding_rows) {  // The kernel writes only real rows.
    out.fill_with_zeros();
    lse.fill(-INFINITY);
  }
  bound.call.out = to_view(out.tensor(), layout);
  bound.call.lse = to_view(lse.tensor(), lse_axes);
  return py::make_tuple(out.tensor().to_python(), lse.tensor().to_python());
}

}  // namespace attnfuse
