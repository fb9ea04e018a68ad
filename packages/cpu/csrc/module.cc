// The Python module. It includes no torch header, so one binary serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "abi.h"
#include "bound_call.h"
#include "outputs.h"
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

bool runs_here(const Build& build) { return (build.needs & ~cpu_features()) == 0; }

// The best build for this CPU, or the one that ATTNFUSE_CPU_ISA names.
const Build& current_build() {
  static const std::vector<Build> runnable = [] {
    std::vector<Build> builds = {ATTNFUSE_BUILDS};
    std::erase_if(builds, std::not_fn(runs_here));
    return builds;
  }();
  const char* requested = std::getenv("ATTNFUSE_CPU_ISA");
  if (!requested || !*requested) return runnable.front();
  py::list names;
  for (const Build& build : runnable) {
    if (std::string_view(build.name) == requested) return build;
    names.append(build.name);
  }
  throw py::value_error(py::str("ATTNFUSE_CPU_ISA must be one of {} on this CPU, got {!r}")
                            .format(py::tuple(names), requested));
}

py::tuple forward(py::handle problem, py::handle tensors, bool has_padding_rows) {
  const Build& build = current_build();
  BoundCall bound(problem, tensors);
  const TorchTensor q(ATTNFUSE_ATTR(tensors, q));
  py::tuple outputs = bind_new_outputs(bound, q, has_padding_rows);
  py::gil_scoped_release released;
  build.forward(bound.call, TorchPool().sized_for(bound.call));
  return outputs;
}

// `gradients` is keyed like `Tensors.differentiable`, and holds the incoming "out" and "lse" too.
void backward(py::handle problem, py::handle tensors, py::handle out, py::handle lse,
              py::dict gradients) {
  const Build& build = current_build();
  BoundCall bound(problem, tensors);
  bound.call.out = to_view(out, bound.layout);
  bound.call.lse = to_view(lse, "bhs");
  const auto view = [&](const std::string& name, std::string_view axes) {
    PyObject* const tensor = PyDict_GetItemString(gradients.ptr(), name.c_str());
    return tensor ? to_view(tensor, axes) : View{};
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
  build.backward(bound.call, views, TorchPool().sized_for(bound.call));
}

}  // namespace
}  // namespace attnfuse

PYBIND11_MODULE(_native, module) {
  using namespace attnfuse;
  code_of(DType::kFloat32);  // Finds torch's ABI now, while no other thread can be in there.

  py::class_<Build>(module, "Build")
      .def_readonly("name", &Build::name)
      .def_property_readonly("runs_here", &runs_here)
      .def(
          "saturate",
          [](const Build& build, bool bfloat16, int64_t steps) {
            const DType dtype = bfloat16 ? DType::kBFloat16 : DType::kFloat32;
            return build.saturate(dtype, steps, TorchPool());
          },
          py::call_guard<py::gil_scoped_release>());
  module.attr("BUILDS") = std::vector<Build>{ATTNFUSE_BUILDS};

  module.def("current_build", &current_build);
  module.def("forward", &forward);
  module.def("backward", &backward);
}
