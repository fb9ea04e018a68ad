// The steps that every call takes, and that would outlast a small attention in Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "memo.h"
#include "snapshot.h"

namespace attnfuse {
namespace {

// The lookups that the functions below need, made once.
struct Names {
  static const Names& get() {
    static const Names* const names = new Names;
    return *names;
  }
  const py::object parameter_type = py::module_::import("torch.nn").attr("Parameter");
  const py::handle is_neg = PyUnicode_InternFromString("is_neg");
  const py::handle requires_grad = PyUnicode_InternFromString("requires_grad");
};

// Whether the dispatcher would hand the argument to our kernel as it is.
bool is_plain(py::handle x) {
  if (x.is_none() || PyLong_CheckExact(x.ptr())) return true;
  const Names& names = Names::get();
  const py::handle type = py::type::handle_of(x);
  if (!type.is(TorchAbi::get().tensor_type) && !type.is(names.parameter_type)) return false;
  const TorchTensor tensor(x);
  if (!is_on_ours(tensor) || !tensor.is_dense() || !tensor.holds_its_elements()) return false;
  const auto negated =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(x.ptr(), names.is_neg.ptr()));
  if (!negated) throw py::error_already_set();
  return negated.ptr() == Py_False;
}

bool wants_gradients(py::tuple tensors) {
  return TorchAbi::get().grad_mode() && !all_leaves(tensors, [](py::handle x) {
           return !is_tensor(x) || x.attr(Names::get().requires_grad).ptr() != Py_True;
         });
}

// Equal for two calls only if they differ in nothing but their tensors' contents and addresses.
// None unless every tensor is plain.
py::object signature(py::tuple tensors, py::tuple options) {
  Description call;
  call.kind.reserve(512), call.sizes.reserve(48);
  if (!all_leaves(tensors, is_plain) || !call.read_tensors(tensors) || !call.read_options(options))
    return py::none();
  call.kind.push_back(TorchAbi::get().grad_mode());
  all_leaves(tensors, [&](py::handle x) {
    if (x.is_none()) return true;
    const TorchTensor tensor(x);
    call.sizes.insert(call.sizes.end(), tensor.strides(), tensor.strides() + tensor.sizes().size());
    call.kind.push_back(x.attr(Names::get().requires_grad).ptr() == Py_True);
    return true;
  });
  const size_t bytes = call.sizes.size() * sizeof(int64_t);
  return py::bytes(call.kind.append(reinterpret_cast<const char*>(call.sizes.data()), bytes));
}

bool lacks_memory(py::handle x) {
  const TorchTensor tensor(x);
  return is_on_ours(tensor) && !tensor.holds_its_elements();
}

}  // namespace
}  // namespace attnfuse

PYBIND11_MODULE(_native, module) {
  using namespace attnfuse;
  // Whatever imports a module is looked up now, while no other thread can be in there.
  TorchAbi::get();
  Names::get();
  Description().read_options(py::make_tuple(py::none()));

  module.def("are_plain", [](py::tuple tensors) { return all_leaves(tensors, is_plain); });
  module.def("wants_gradients", &wants_gradients);
  module.def("signature", &signature);
  module.def("lacks_memory", &lacks_memory);

  py::class_<Memo>(module, "Memo")
      .def(py::init<>())
      .def("find", &Memo::find)
      .def("keep", &Memo::keep)
      .def("clear", &Memo::clear)
      .def("__len__", &Memo::size);

  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<py::handle, py::handle>())
      .def("matches", &Snapshot::matches);
}
