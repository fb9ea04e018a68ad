// The steps that every call takes, and that would outlast a small attention in Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "memo.h"
#include "snapshot.h"

namespace attnfuse {
namespace {

// Whether the dispatcher would hand the argument to our kernel as it is.
bool is_plain(py::handle x) {
  if (x.is_none() || PyLong_CheckExact(x.ptr())) return true;
  if (is_sequence(x)) return std::ranges::all_of(items_of(x), is_plain);
  return is_no_subclass(x) && lies_plainly_in_memory(x, TorchTensor(x));
}

bool wants_gradients(py::handle x) {
  if (!is_sequence(x)) return is_tensor(x) && x.attr("requires_grad").ptr() == Py_True;
  return TorchAbi::get().grad_mode() && std::ranges::any_of(items_of(x), wants_gradients);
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

  module.def("are_plain", &is_plain);
  module.def("wants_gradients", &wants_gradients);
  module.def("lacks_memory", &lacks_memory);

  py::class_<Memo>(module, "Memo")
      .def(py::init<py::type, std::vector<Probe>, std::vector<Probe>>())
      .def("is_watched", &Memo::is_watched)
      .def("enter", &Memo::enter)
      .def("find", &Memo::find)
      .def("keep", &Memo::keep)
      .def("clear", &Memo::clear)
      .def("__len__", &Memo::size);

  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<py::handle, py::handle>())
      .def("matches", &Snapshot::matches);
}
