// A Python value with holes, which each call fills with its own tensors and lengths.
#pragma once

#include <functional>
#include <vector>

#include "description.h"

namespace attnfuse {

class Pattern {
 public:
  // Gives the index into `Description::sizes` that an object stands for, or -1.
  using SizeOf = std::function<int(py::handle)>;

  // Makes a hole of each tensor and each length in `value`, at any depth of tuples and lists.
  Pattern(py::handle value, const Description& call, const SizeOf& size_of)
      : size_(size_of(value)) {
    if (size_ >= 0) return;
    if (is_tensor(value)) {
      tensor_ = std::ranges::find(call.tensors, value.ptr()) - call.tensors.begin();
      if (tensor_ == std::ssize(call.tensors)) throw std::logic_error("a memo must hold no tensor");
      return;
    }
    constant_ = py::reinterpret_borrow<py::object>(value);
    if (!is_sequence(value)) return;
    for (size_t n = 0; n < items_of(value).size(); ++n) {
      Pattern item(items_of(value)[n], call, size_of);
      if (!item.constant_ || !item.holes_.empty()) holes_.emplace_back(n, std::move(item));
    }
    if (!holes_.empty()) constant_ = copy_with([](const Pattern&) { return py::none(); });
  }

  py::object filled(const Description& call) const {
    if (size_ >= 0) return py::int_(call.sizes[size_]);
    if (tensor_ >= 0) return py::reinterpret_borrow<py::object>(call.tensors[tensor_]);
    if (holes_.empty()) return constant_;
    return copy_with([&](const Pattern& hole) { return hole.filled(call); });
  }

 private:
  // A sequence of the same type, which may be a named tuple.
  template <class Fill>
  py::object copy_with(Fill fill) const {
    const auto items = items_of(constant_);
    PyTypeObject* const type = Py_TYPE(constant_.ptr());
    const py::object copy = checked(PyList_Check(constant_.ptr()) ? PyList_New(items.size())
                                    : type == &PyTuple_Type ? PyTuple_New(items.size())
                                                            : type->tp_alloc(type, items.size()));
    const auto slots = items_of(copy);
    std::ranges::transform(items, slots.begin(), [](PyObject* x) { return Py_NewRef(x); });
    for (const auto& [n, hole] : holes_)
      Py_DECREF(std::exchange(slots[n], fill(hole).release().ptr()));
    return copy;
  }

  int size_, tensor_ = -1;
  py::object constant_;
  std::vector<std::pair<size_t, Pattern>> holes_;
};

}  // namespace attnfuse
