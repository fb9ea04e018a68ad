// The Python module. It includes no torch header, so one binary serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>
#include <vector>

#include "abi.h"
#include "torch_pool.h"

namespace py = pybind11;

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

using PyView = std::tuple<uintptr_t, int, std::array<int64_t, 4>>;  // address, DType, byte strides

View to_view(const std::optional<PyView>& view) {
  if (!view) return {};
  const auto& [data, dtype, strides] = *view;
  return {reinterpret_cast<char*>(data),
          DType{dtype},
          {strides[0], strides[1], strides[2], strides[3]}};
}

void forward(const Build& build, const TorchPool& pool, py::handle problem,
             const std::vector<std::array<int64_t, 4>>& extents, py::dict views,
             const std::vector<PyView>& bias_views, int64_t seed) {
  std::vector<Sequence> sequences;
  for (const auto& [q_start, q_len, kv_start, kv_len] : extents) {
    sequences.push_back({q_start, q_len, kv_start, kv_len});
  }
  std::vector<View> biases;
  for (const PyView& bias : bias_views) biases.push_back(to_view(bias));

  const auto size = [&](const char* name) { return problem.attr(name).cast<int64_t>(); };
  const auto reach = [&](const char* name) {
    return problem.attr(name).cast<std::optional<int64_t>>().value_or(kUnbounded);
  };
  const auto view = [&](const char* name) {
    return to_view(views[name].cast<std::optional<PyView>>());
  };
  const Call call = {
      .batch = size("batch"),
      .q_heads = size("q_heads"),
      .kv_heads = size("kv_heads"),
      .max_q_len = size("q_len"),
      .head_dim = size("head_dim"),
      .v_head_dim = size("v_head_dim"),
      .sequences = sequences.data(),
      .scale = problem.attr("scale").cast<float>(),
      .softcap = problem.attr("softcap").cast<std::optional<float>>().value_or(0),
      .left = reach("left"),
      .right = reach("right"),
      .bottom_right = problem.attr("align").cast<std::string>() == "bottom_right",
      .dropout = problem.attr("dropout").cast<double>(),
      .seed = static_cast<uint64_t>(seed),
      .q = view("q"),
      .k = view("k"),
      .v = view("v"),
      .out = view("out"),
      .lse = view("lse"),
      .alibi = view("alibi"),
      .sinks = view("sinks"),
      .mask = view("mask"),
      .biases = biases.data(),
      .bias_count = static_cast<int>(biases.size()),
  };
  py::gil_scoped_release released;
  build.forward(call, pool);
}

}  // namespace
}  // namespace attnfuse

PYBIND11_MODULE(_native, module) {
  using namespace attnfuse;

  py::class_<TorchPool>(module, "TorchPool").def(py::init<uintptr_t, int>());

  py::class_<Build>(module, "Build")
      .def_readonly("name", &Build::name)
      .def_property_readonly(
          "runs_here", [](const Build& build) { return (build.needs & ~cpu_features()) == 0; })
      .def("forward", &forward)
      .def(
          "saturate",
          [](const Build& build, const TorchPool& pool, int dtype, int64_t steps) {
            return build.saturate(DType{dtype}, steps, pool);
          },
          py::call_guard<py::gil_scoped_release>());

  module.attr("BUILDS") = std::vector<Build>{ATTNFUSE_BUILDS};
}
