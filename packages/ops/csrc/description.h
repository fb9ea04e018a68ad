// A call, boiled down to what its checks and the choice of its backend can depend on.
//
// Nothing here knows what an argument means, so a new argument needs no change to this file.
#pragma once

#include <algorithm>
#include <forward_list>
#include <memory_resource>
#include <string>
#include <vector>

#include "torch_abi.h"

namespace attnfuse {

// The lookups that this extension needs, made once.
struct Names {
  static const Names& get() {
    static const Names* const names = new Names;
    return *names;
  }
  const py::object parameter_type = py::module_::import("torch.nn").attr("Parameter");
  const py::object dtype_type = py::module_::import("torch").attr("dtype");
  const py::object is_neg = TorchAbi::get().tensor_type.attr("is_neg");
  const py::object requires_grad = TorchAbi::get().tensor_type.attr("requires_grad");
};

// Takes over the result of a function of Python's C API.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_sequence(py::handle x) { return PyTuple_Check(x.ptr()) || PyList_Check(x.ptr()); }

inline std::span<PyObject*> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(Py_SIZE(sequence.ptr()))};
}

inline bool is_tensor(py::handle x) {
  return PyObject_TypeCheck(x.ptr(), (PyTypeObject*)TorchAbi::get().tensor_type.ptr());
}

inline bool is_no_subclass(py::handle x) {
  const py::handle type = py::type::handle_of(x);
  return type.is(TorchAbi::get().tensor_type) || type.is(Names::get().parameter_type);
}

// Only for a tensor of no subclass, since it skips the lookup of the attribute.
inline bool requires_grad(py::handle x) {
  PyObject* const property = Names::get().requires_grad.ptr();
  return checked(Py_TYPE(property)->tp_descr_get(property, x.ptr(), nullptr)).ptr() == Py_True;
}

// Only these kinds of device have memory that our kernels read.
inline bool is_on_ours(const TorchTensor& x) {
  return x.device_type() == TorchAbi::get().cpu || x.device_type() == TorchAbi::get().cuda;
}

// Whether the dispatcher would hand a tensor of no subclass to our kernel as it is.
inline bool lies_plainly_in_memory(py::handle x, const TorchTensor& tensor) {
  return is_on_ours(tensor) && tensor.is_dense() && tensor.holds_its_elements() &&
         checked(PyObject_CallOneArg(Names::get().is_neg.ptr(), x.ptr())).ptr() == Py_False;
}

class Description {
  std::byte buffer_[2048];  // A usual call fits in here, and so needs no allocation.
  std::pmr::monotonic_buffer_resource memory_{buffer_, sizeof buffer_};

 public:
  // A direct call skips the dispatcher. Its tensors must be plain, and its kind also holds what
  // autograd and SDPA's conventions depend on: who requires grad, and the order of the strides.
  explicit Description(bool is_direct = false) : is_direct(is_direct) {
    kind.reserve(384), sizes.reserve(48), strides.reserve(48), tensors.reserve(16);
  }

  const bool is_direct;
  // Everything but the numbers below: the type of each argument, each dtype, device and rank, which
  // tensors are one object, and each option that is no integer.
  std::pmr::string kind{&memory_};
  // Each size of each tensor and each integer, in the order of the arguments.
  std::pmr::vector<int64_t> sizes{&memory_};
  std::pmr::vector<int64_t> strides{&memory_};
  std::pmr::vector<PyObject*> tensors{&memory_};

  // Where one of `sizes` came from: an axis of a tensor, or an index into a sequence.
  using Place = std::pair<PyObject*, size_t>;
  std::vector<Place>* places = nullptr;  // filled in if it is set

  // False if it meets a type that it can't tell apart, or a tensor that lacks its memory.
  bool read(py::handle sequence) {
    const auto items = items_of(sequence);
    for (size_t n = 0; n < items.size(); ++n) {
      if (!read_item(items[n], {sequence.ptr(), n})) return false;
    }
    return true;
  }

  template <class... Values>
  bool note(char tag, const Values&... values) {
    kind.push_back(tag);
    (kind.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
    return true;
  }

 private:
  // Types are exact, or True would pass for 1, and 1 for 1.0.
  bool read_item(PyObject* x, Place place) {
    if (x == Py_None) return note('n');
    if (PyBool_Check(x)) return note(x == Py_True ? 'y' : 'x');
    if (PyFloat_CheckExact(x)) return note('f', PyFloat_AS_DOUBLE(x));
    if (PyLong_CheckExact(x)) {
      int overflow;
      add_size(PyLong_AsLongLongAndOverflow(x, &overflow), place);
      return !overflow && note('i');
    }
    if (PyUnicode_CheckExact(x)) {
      if (!PyUnicode_IS_ASCII(x)) return false;
      note('s', PyUnicode_GET_LENGTH(x));
      kind.append(static_cast<const char*>(PyUnicode_DATA(x)), PyUnicode_GET_LENGTH(x));
      return true;
    }
    if (is_sequence(x)) return note('[') && read(x) && note(']');
    // There is one object for each dtype.
    if (py::type::handle_of(x).is(Names::get().dtype_type)) return note('d', x);
    return (is_direct ? is_no_subclass(x) : is_tensor(x)) && read_tensor(x);
  }

  bool read_tensor(PyObject* object) {
    const int32_t index = std::ranges::find(tensors, object) - tensors.begin();
    if (index < std::ssize(tensors)) return note('=', index);
    const TorchTensor& x = handles_.emplace_front(object);
    if (is_direct ? !lies_plainly_in_memory(object, x)
                  : !x.is_dense() || (is_on_ours(x) && !x.holds_its_elements())) {
      return false;
    }
    tensors.push_back(object);
    const auto shape = x.sizes();
    const int64_t* steps = x.strides();
    const int32_t type[] = {x.dtype(), x.device_type(), x.device_index(), int32_t(shape.size())};
    note(is_direct && requires_grad(object) ? 'g' : 't', type);
    for (size_t n = 0; n < shape.size(); ++n) {
      add_size(shape[n], {object, n});
      strides.push_back(steps[n]);
      if (!is_direct) continue;
      // The stride's rank among the others, and whether it is 0, 1 or more.
      const auto rank = std::count_if(steps, steps + shape.size(),
                                      [&](int64_t other) { return other < steps[n]; });
      note(3 * rank + std::min<int64_t>(steps[n], 2));
    }
    return true;
  }

  void add_size(int64_t size, Place place) {
    sizes.push_back(size);
    if (places) places->push_back(place);
  }

  // While these live, a kernel's own handles to the same tensors are much cheaper to make.
  std::pmr::forward_list<TorchTensor> handles_{&memory_};
};

}  // namespace attnfuse
