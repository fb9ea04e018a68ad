// A call, boiled down to what its checks and the choice of its backend can depend on.
//
// Nothing here knows what an argument means, so a new argument needs no change to this file.
#pragma once

#include <string>
#include <vector>

#include "torch_abi.h"

namespace attnfuse {

// Calls `visit` with each item of a tuple, and with each item of a list or a tuple inside it.
template <class Visit>
bool all_leaves(py::handle tuple, Visit visit) {
  for (py::handle item : py::reinterpret_borrow<py::tuple>(tuple)) {
    if (!PyList_Check(item.ptr()) && !PyTuple_Check(item.ptr())) {
      if (!visit(item)) return false;
      continue;
    }
    for (Py_ssize_t n = 0; n < PySequence_Fast_GET_SIZE(item.ptr()); ++n) {
      if (!visit(PySequence_Fast_GET_ITEM(item.ptr(), n))) return false;
    }
  }
  return true;
}

inline bool is_tensor(py::handle x) {
  return PyObject_TypeCheck(x.ptr(), (PyTypeObject*)TorchAbi::get().tensor_type.ptr());
}

// Only these kinds of device have memory that our kernels read.
inline bool is_on_ours(const TorchTensor& x) {
  return x.device_type() == TorchAbi::get().cpu || x.device_type() == TorchAbi::get().cuda;
}

struct Description {
  // Everything but `sizes`: the type of each argument, each dtype, device and rank, and each
  // option that is no integer.
  std::string kind;
  // Each size of each tensor and each integer, in the order of the arguments.
  std::vector<int64_t> sizes;

  // Each is false if it meets a type that it can't tell apart, or a tensor that lacks its memory.
  bool read_tensors(py::tuple tensors) {
    for (py::handle x : tensors) {
      if (!(x.is_none() ? note('n') : is_tensor(x) ? read_tensor(x) : read_list(x.ptr())))
        return false;
    }
    return true;
  }
  bool read_options(py::tuple options) {
    for (py::handle x : options) {
      if (!read_option(x.ptr())) return false;
    }
    return true;
  }

  // Takes a dense tensor, and returns its rank.
  size_t note_tensor(const TorchTensor& x) {
    const auto shape = x.sizes();
    sizes.insert(sizes.end(), shape.begin(), shape.end());
    note('t', int8_t(x.dtype()), int8_t(x.device_type()), int16_t(x.device_index()),
         int16_t(shape.size()));
    return shape.size();
  }

 private:
  template <class... Values>
  bool note(char tag, const Values&... values) {
    kind.push_back(tag);
    (kind.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
    return true;
  }

  // Types are exact, or True would pass for 1, and 1 for 1.0.
  bool read_option(PyObject* x) {
    static PyTypeObject* const dtype_type =
        Py_TYPE(py::module_::import("torch").attr("int8").ptr());
    if (x == Py_None) return note('n');
    if (PyBool_Check(x)) return note(x == Py_True ? 'y' : 'x');
    if (PyFloat_CheckExact(x)) return note('f', PyFloat_AS_DOUBLE(x));
    if (PyLong_CheckExact(x)) {
      int overflow;
      sizes.push_back(PyLong_AsLongLongAndOverflow(x, &overflow));
      return !overflow && note('i');
    }
    if (PyUnicode_CheckExact(x)) {
      if (!PyUnicode_IS_ASCII(x)) return false;
      note('s', PyUnicode_GET_LENGTH(x));
      kind.append(static_cast<const char*>(PyUnicode_DATA(x)), PyUnicode_GET_LENGTH(x));
      return true;
    }
    return Py_IS_TYPE(x, dtype_type) && note('d', x);  // There is one object for each dtype.
  }

  bool read_list(PyObject* x) {
    if (!PyList_Check(x) && !PyTuple_Check(x)) return false;
    note('[');
    for (Py_ssize_t n = 0; n < PySequence_Fast_GET_SIZE(x); ++n) {
      PyObject* item = PySequence_Fast_GET_ITEM(x, n);
      if (!is_tensor(item) || !read_tensor(item)) return false;
    }
    return note(']');
  }

  bool read_tensor(py::handle object) {
    const TorchTensor x(object);
    if (!x.is_dense() || (is_on_ours(x) && !x.holds_its_elements())) return false;
    note_tensor(x);
    return true;
  }
};

}  // namespace attnfuse
