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

bool is_no_subclass(py::handle x) {
  const py::handle type = py::type::handle_of(x);
  return type.is(TorchAbi::get().tensor_type) || type.is(Names::get().parameter_type);
}

bool lies_plainly_in_memory(py::handle x, const TorchTensor& tensor) {
  if (!is_on_ours(tensor) || !tensor.is_dense() || !tensor.holds_its_elements()) return false;
  const auto negated = py::reinterpret_steal<py::object>(
      PyObject_CallMethodNoArgs(x.ptr(), Names::get().is_neg.ptr()));
  if (!negated) throw py::error_already_set();
  return negated.ptr() == Py_False;
}

// Whether the dispatcher would hand the argument to our kernel as it is.
bool is_plain(py::handle x) {
  if (x.is_none() || PyLong_CheckExact(x.ptr())) return true;
  return is_no_subclass(x) && lies_plainly_in_memory(x, TorchTensor(x));
}

bool wants_gradients(py::tuple tensors) {
  return TorchAbi::get().grad_mode() && !all_leaves(tensors, [](py::handle x) {
           return !is_tensor(x) || x.attr(Names::get().requires_grad).ptr() != Py_True;
         });
}

// Equal for two calls only if they differ in nothing but their tensors' contents and addresses.
// None unless each of `tensors` is a plain tensor or None.
py::object signature(py::tuple tensors, py::tuple options) {
  Description call;
  call.kind.reserve(512), call.sizes.reserve(48);
  for (py::handle x : tensors) {
    if (x.is_none()) {
      call.kind.push_back('n');
      continue;
    }
    if (!is_no_subclass(x)) return py::none();
    const TorchTensor tensor(x);
    if (!lies_plainly_in_memory(x, tensor)) return py::none();
    const size_t rank = call.note_tensor(tensor);
    call.sizes.insert(call.sizes.end(), tensor.strides(), tensor.strides() + rank);
    call.kind.push_back(x.attr(Names::get().requires_grad).ptr() == Py_True);
  }
  if (!call.read_options(options)) return py::none();
  call.kind.push_back(TorchAbi::get().grad_mode());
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
