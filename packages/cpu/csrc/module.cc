// The Python module. It includes no torch header, so one binary serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "abi.h"
#include "bound_call.h"
#include "torch_pool.h"

namespace attnfuse {

extern const Build ATTNFUSE_BUILDS;  // A comma-separated list, best first.

namespace {

unsigned cpu_features() {
  unsigned features = 0;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) features |= kAvx2;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    features |= kAvx512;
  }
  if (__builtin_cpu_supports("avx512bf16")) features |= kAvx512Bf16;
#endif
  return features;
}

// For a new, dense tensor. Faulting it in by small pages costs a short call several percent.
void prefer_huge_pages([[maybe_unused]] py::handle tensor) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto bytes = ATTNFUSE_ATTR(tensor, nbytes).cast<uintptr_t>();
  if (bytes < kHugePage) return;
  const auto begin = ATTNFUSE_ATTR(tensor, data_ptr)().cast<uintptr_t>();
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, end = (begin + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void forward(const Build& build, const TorchPool& pool, py::handle problem, py::handle tensors,
             const Extents& extents, py::handle out, py::handle lse) {
  const BoundCall bound(problem, tensors, extents, out, lse);
  prefer_huge_pages(out);
  py::gil_scoped_release released;
  build.forward(bound.call, pool.sized_for(bound.call));
}

// `gradients` is keyed like `Tensors.differentiable`, and holds the incoming "out" and "lse" too.
void backward(const Build& build, const TorchPool& pool, py::handle problem, py::handle tensors,
              const Extents& extents, py::handle out, py::handle lse, py::dict gradients) {
  const BoundCall bound(problem, tensors, extents, out, lse);
  const auto view = [&](const std::string& name, std::string_view axes) {
    return to_view(gradients.attr("get")(name), axes);
  };
  std::vector<View> biases;
  for (int n = 0; n < bound.call.bias_count; ++n) {
    biases.push_back(view("bias" + std::to_string(n), "bhsd"));
  }
  const std::string& axes = bound.layout;
  const Gradients views = {
      view("out", axes),    view("lse", "bhs"), view("q", axes),
      view("k", axes),      view("v", axes),    view("alibi", "bhs"),
      view("sinks", "bhs"), biases.data(),      ATTNFUSE_ATTR(problem, partial).cast<bool>()};
  py::gil_scoped_release released;
  build.backward(bound.call, views, pool.sized_for(bound.call));
}

}  // namespace
}  // namespace attnfuse

PYBIND11_MODULE(_native, module) {
  using namespace attnfuse;
  to_view(py::none(), "");  // Looks up torch's dtypes now, while no other thread can be in there.

  py::class_<TorchPool>(module, "TorchPool").def(py::init<uintptr_t, int>());

  py::class_<Build>(module, "Build")
      .def_readonly("name", &Build::name)
      .def_property_readonly(
          "runs_here", [](const Build& build) { return (build.needs & ~cpu_features()) == 0; })
      .def("forward", &forward)
      .def("backward", &backward)
      .def(
          "saturate",
          [](const Build& build, const TorchPool& pool, bool bfloat16, int64_t steps) {
            return build.saturate(bfloat16 ? DType::kBFloat16 : DType::kFloat32, steps, pool);
          },
          py::call_guard<py::gil_scoped_release>());

  // A tenth of the time of `os.environ`, which every call would pay.
  module.def("requested_build", []() -> const char* { return std::getenv("ATTNFUSE_CPU_ISA"); });

  module.attr("BUILDS") = std::vector<Build>{ATTNFUSE_BUILDS};
}
