// The Python module. It includes no torch header, so one binary serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "abi.h"
#include "binding/bound_call.h"
#include "binding/outputs.h"
#include "binding/torch_pool.h"
#include "cache/step.h"

namespace attnfuse {

extern const Build ATTNFUSE_BUILDS;  // A comma-separated list, best first.

namespace {

#if defined(__x86_64__)
// Linux lets a process use AMX only once it has asked, since each signal then needs more stack.
bool may_use_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24;
  unsigned a, b, c, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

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
  if (may_use_amx()) features |= kAmx;
#endif
  return features;
}

bool is_zen4() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

bool runs_here(const Build& build) { return (build.needs & ~cpu_features()) == 0; }

size_t retired_builds = 0;  // The best so many failed their check at first use. The GIL guards it.

// The best build for this CPU, or the one that ATTNFUSE_CPU_ISA names.
const Build& current_build() {
  static const std::vector<Build> runnable = [] {
    std::vector<Build> builds = {ATTNFUSE_BUILDS};
    std::erase_if(builds, std::not_fn(runs_here));
    return builds;
  }();
  const char* requested = std::getenv("ATTNFUSE_CPU_ISA");
  if (!requested || !*requested) return runnable.at(retired_builds);
  py::list names;
  for (const Build& build : runnable) {
    if (std::string_view(build.name) == requested) return build;
    names.append(build.name);
  }
  throw py::value_error(py::str("ATTNFUSE_CPU_ISA must be one of {} on this CPU, got {!r}")
                            .format(py::tuple(names), requested));
}

py::tuple attend(BoundCall& bound, py::handle problem, py::handle tensors) {
  const Build& build = current_build();
  Call& call = bound.call;
  Shape shape = Shape::of(ATTNFUSE_FIELD(tensors, q), bound.layout);
  shape['d'] = call.v_head_dim;
  const Output out(shape, call.q.dtype, ATTNFUSE_FIELD(problem, out_order));
  const Output lse(shape.reordered(bound.lse_axes()), DType::kFloat32);
  call.out = out.view, call.lse = lse.view, call.is_on_zen4 = is_zen4();
  {
    py::gil_scoped_release released;
    if (bound.pads_queries) out.fill_with_zeros(), lse.fill(-INFINITY);
    build.forward(call, TorchPool().sized_for(call, 1));
  }
  bound.raise_any_fault();
  return py::make_tuple(out.to_python(), lse.to_python());
}

py::tuple forward(py::tuple problem, py::tuple tensors, py::handle programs) {
  BoundCall bound(problem, tensors, programs);
  return attend(bound, problem, tensors);
}

// An `attnfuse_core.bookkeeping.StepKernel`, once it has its `programs`.
py::object step(py::handle programs, py::tuple problem, int64_t limit, bool renumbers,
                py::tuple store, py::handle slots, py::tuple tensors,
                std::optional<std::vector<int64_t>> promised) {
  auto step = std::make_unique<CacheStep>(problem, tensors, store, programs);
  if (!step->place(to_view(slots, "b"), limit, renumbers,
                   promised.value_or(std::vector<int64_t>())))
    return py::none();
  step->write();
  if (promised) return py::cast(std::move(step));
  const py::tuple outputs = attend(step->bound, problem, tensors);
  step->commit();
  return outputs;
}

// Returns the gradients of q, k and v. `sums` has those of the other inputs that are wanted, as the
// kernel's `Gradients` describes them, under the names of `Tensors.differentiable`.
py::tuple backward(py::tuple problem, py::tuple tensors, py::handle programs, py::handle out,
                   py::handle lse, py::handle grad_out, py::handle grad_lse, py::dict sums) {
  const Build& build = current_build();
  BoundCall bound(problem, tensors, programs);
  Call& call = bound.call;
  const std::string& axes = bound.layout;
  call.out = to_view(out, axes), call.lse = to_view(lse, "bhs");

  const py::handle order = ATTNFUSE_FIELD(problem, gradient_order);
  const Shape k_shape = Shape::of(ATTNFUSE_FIELD(tensors, k), axes);
  const Shape v_shape = Shape::of(ATTNFUSE_FIELD(tensors, v), axes);
  const Output q(Shape::of(ATTNFUSE_FIELD(tensors, q), axes), call.q.dtype, order);
  const Output k(k_shape, call.q.dtype, order), v(v_shape, call.q.dtype, order);
  std::optional<Output> k_sum, v_sum;
  if (call.q.dtype != DType::kFloat32) {
    k_sum.emplace(k_shape, DType::kFloat32), v_sum.emplace(v_shape, DType::kFloat32);
  }

  const auto sum = [&](const std::string& name, std::string_view axes) {
    PyObject* const tensor = PyDict_GetItemString(sums.ptr(), name.c_str());
    return tensor ? to_view(tensor, axes) : View{};
  };
  std::vector<View> biases;
  for (int n = 0; n < call.bias_count; ++n)
    biases.push_back(sum("bias" + std::to_string(n), "bhsd"));
  std::vector<double*> source_sums(bound.sources.size());
  int64_t copies = 0;
  for (size_t n = 0; n < source_sums.size(); ++n) {
    const std::string name = n == 0   ? "score_floats"
                             : n == 1 ? "score_ints"
                                      : "captured" + std::to_string(n - 2);
    if (PyObject* const found = PyDict_GetItemString(sums.ptr(), name.c_str())) {
      const TorchTensor tensor(found);
      source_sums[n] = reinterpret_cast<double*>(tensor.data()), copies = tensor.sizes()[0];
    }
  }
  const Gradients gradients = {
      .out = to_view(grad_out, axes),
      .lse = to_view(grad_lse, "bhs"),
      .q = q.view,
      .k = k.view,
      .v = v.view,
      .k_sum = k_sum ? k_sum->view : k.view,
      .v_sum = v_sum ? v_sum->view : v.view,
      .alibi = sum("alibi", "bhs"),
      .sinks = sum("sinks", "bhs"),
      .biases = biases.data(),
      .source_sums = source_sums.data(),
      .source_sum_copies = copies,
      .partial = ATTNFUSE_FIELD(problem, partial).cast<bool>(),
  };
  {
    py::gil_scoped_release released;
    if (bound.pads_queries) q.fill_with_zeros();
    if (bound.pads_keys) k.fill_with_zeros(), v.fill_with_zeros();
    build.backward(call, gradients, TorchPool().sized_for(call, 3));
  }
  return py::make_tuple(q.to_python(), k.to_python(), v.to_python());
}

// Returns `out`, `lse` and their tangents. `along` is `tensors` as `Build::tangents` takes them.
py::tuple tangents(py::tuple problem, py::tuple tensors, py::tuple along) {
  const Build& build = current_build();
  BoundCall bound(problem, tensors), moved(problem, along);
  Call &call = bound.call, &tangent = moved.call;
  Shape shape = Shape::of(ATTNFUSE_FIELD(tensors, q), bound.layout);
  shape['d'] = call.v_head_dim;
  const Shape rows = shape.reordered(bound.lse_axes());
  const Output out(shape, call.q.dtype, ATTNFUSE_FIELD(problem, out_order));
  const Output d_out(shape, call.q.dtype);
  const Output lse(rows, DType::kFloat32), d_lse(rows, DType::kFloat32);
  call.out = out.view, call.lse = lse.view, tangent.out = d_out.view, tangent.lse = d_lse.view;
  {
    py::gil_scoped_release released;
    if (bound.pads_queries) {
      out.fill_with_zeros(), lse.fill(-INFINITY), d_out.fill_with_zeros(), d_lse.fill_with_zeros();
    }
    build.tangents(call, tangent, TorchPool().sized_for(call, 3));
  }
  return py::make_tuple(out.to_python(), lse.to_python(), d_out.to_python(), d_lse.to_python());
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
#define ATTNFUSE_QUOTED(name) #name,
  module.attr("OPERATIONS") = std::vector<std::string>{ATTNFUSE_OPERATIONS(ATTNFUSE_QUOTED)};

  py::class_<CacheStep>(module, "CacheStep")
      .def_readonly("fresh_pages", &CacheStep::fresh_pages)
      .def("attend", [](CacheStep& x) { return attend(x.bound, x.problem, x.tensors); })
      .def("commit", &CacheStep::commit);

  module.def("step", &step);
  module.def("current_build", &current_build);
  module.def("retire_builds", [](size_t count) { retired_builds = count; });
  module.def("forward", &forward, py::arg(), py::arg(), py::arg() = py::none());
  module.def("backward", &backward);
  module.def("tangents", &tangents);
}
