// The Python module. It includes no torch header and links no CUDA library dynamically, so one
// binary serves every torch version and imports on any machine.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "kernels.h"
#include "plan.h"

namespace py = pybind11;

namespace attnfuse {
namespace {

// Reads a record's attribute into a variable, as that variable's type.
struct Field {
  py::handle record;
  const char* name;

  template <typename T>
  void operator>>(T& target) const {
    target = record.attr(name).cast<T>();
  }
};

std::vector<Step> to_steps(py::handle records) {
  std::vector<Step> steps;
  for (const py::handle record : records) {
    Step& step = steps.emplace_back();
    Field{record, "result"} >> step.result;
    Field{record, "dtype"} >> step.dtype;
    Field{record, "op"} >> step.op;
    Field{record, "inputs"} >> step.inputs;
  }
  return steps;
}

Graph to_graph(py::handle record) {
  Graph graph;
  for (const py::handle item : record.attr("operands")) {
    Operand& operand = graph.operands.emplace_back();
    Field{item, "name"} >> operand.name;
    Field{item, "dtype"} >> operand.dtype;
    Field{item, "dims"} >> operand.dims;
    Field{item, "strides"} >> operand.strides;
    Field{item, "offsets"} >> operand.offsets;
  }
  Field{record, "backward"} >> graph.backward;
  Field{record, "kv_len"} >> graph.kv_len;
  Field{record, "scale"} >> graph.scale;
  Field{record, "dropout"} >> graph.dropout;
  Field{record, "left_bound"} >> graph.left_bound;
  Field{record, "right_bound"} >> graph.right_bound;
  Field{record, "bottom_right"} >> graph.bottom_right;
  Field{record, "deterministic"} >> graph.deterministic;
  Field{record, "q_tokens"} >> graph.q_tokens;
  Field{record, "kv_tokens"} >> graph.kv_tokens;
  graph.score_steps = to_steps(record.attr("score_steps"));
  graph.gradient_steps = to_steps(record.attr("gradient_steps"));
  return graph;
}

View make_view(uintptr_t data, int dtype, int storage, std::array<int64_t, 4> shape,
               std::array<int64_t, 4> strides, int64_t itemsize) {
  View view = {reinterpret_cast<char*>(data), DType{dtype}, Storage{storage}};
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = shape[axis] == 1 ? 0 : strides[axis] * itemsize;
  }
  return view;
}

Side make_side(int batch, int longest, int tokens, uintptr_t starts, uintptr_t lens,
               uintptr_t pages, int64_t pages_per_sequence) {
  const auto array = [](uintptr_t address) { return reinterpret_cast<const int32_t*>(address); };
  return {batch, longest, tokens, array(starts), array(lens), array(pages), pages_per_sequence};
}

// Python passes the stream, and then the kernel's fields in order.
template <typename Kernel, typename... Fields>
void bind_kernel(py::module_& module, const char* name) {
  module.def(
      name,
      [](Stream stream, const Sequences& sequences, const Fields&... fields) {
        launch(Kernel{sequences, fields...}, stream);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace
}  // namespace attnfuse

PYBIND11_MODULE(_native, module) {
  using namespace attnfuse;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::register_exception<Rejected>(module, "Rejected");
  py::class_<FrontendPlan>(module, "FrontendPlan")
      .def(py::init([](py::handle record, int arch, const FrontendPlan::Target& target) {
        const Graph graph = to_graph(record);
        const py::gil_scoped_release released;
        return std::make_unique<FrontendPlan>(graph, arch, target);
      }))
      .def("engines", &FrontendPlan::engines)
      .def("build", &FrontendPlan::build, WithoutGil())
      .def("execute", &FrontendPlan::execute, WithoutGil())
      .def("engine", &FrontendPlan::engine)
      .def("workspace_size", &FrontendPlan::workspace_size);
  module.def("describe_device", &describe_device);
  module.def("driver_version", &driver_version);
  module.attr("RUNTIME_VERSION") = runtime_version();

  py::class_<Stream>(module, "Stream").def(py::init<int, uintptr_t>());
  py::class_<View>(module, "View").def(py::init<>()).def(py::init(&make_view));
  py::class_<Side>(module, "Side").def(py::init(&make_side));
  py::class_<Sequences>(module, "Sequences").def(py::init<Side, Side, int64_t, int64_t, bool>());
  bind_kernel<WriteLengths, View, View>(module, "write_lengths");
  bind_kernel<WriteOffsets, bool, int64_t, View>(module, "write_offsets");
  bind_kernel<CopyRows, bool, View, View>(module, "copy_rows");
  bind_kernel<FindPeaks, View, View>(module, "find_peaks");
  bind_kernel<ChooseShifts, View, View>(module, "choose_shifts");
  bind_kernel<FinishRows, View, View, View, View, View, View, bool>(module, "finish_rows");
  bind_kernel<RestoreStats, View, View, View>(module, "restore_stats");
  bind_kernel<SinkGradient, View, View, View, View, View, View>(module, "sink_gradient");
  module.attr("PEAK_LANES") = kPeakLanes;
  module.attr("ROW_LANES") = kRowLanes;
}
