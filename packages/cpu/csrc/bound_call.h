// Reads a `Call` out of attnfuse_core's `Problem` and `Tensors`, through their Python attributes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "abi.h"

// An attribute, by a name that is made only once: a small call looks up about sixty.
#define ATTNFUSE_ATTR(object, name)                                        \
  (object).attr([] {                                                       \
    static const pybind11::handle key = PyUnicode_InternFromString(#name); \
    return key;                                                            \
  }())

namespace attnfuse {

namespace py = pybind11;

// Each `Sequence`'s fields in order, or nothing if all are whole.
using Extents = std::optional<std::vector<std::array<int64_t, 4>>>;

// Puts the tensor's `axes` in the order "bhsd". Those that are missing or of size 1 broadcast.
// A tensor with fewer dimensions than `axes` has the last of them, as in broadcasting.
inline View to_view(py::handle tensor, std::string_view axes) {
  // In the order of `DType`, each with its size.
  static const auto known = [] {
    const py::object torch = py::module_::import("torch");
    const auto dtype = [&](const char* name) { return py::object(torch.attr(name)).release(); };
    return std::array<std::pair<py::handle, int64_t>, 5>{{{dtype("float32"), 4},
                                                          {dtype("bfloat16"), 2},
                                                          {dtype("float16"), 2},
                                                          {dtype("bool"), 1},
                                                          {dtype("int64"), 8}}};
  }();
  if (tensor.is_none()) return {};
  const py::object dtype = ATTNFUSE_ATTR(tensor, dtype);
  const auto found =
      std::ranges::find_if(known, [&](auto& entry) { return entry.first.is(dtype); });
  if (found == known.end())
    throw py::type_error("the CPU kernel was given a dtype that it refuses");

  View view = {reinterpret_cast<char*>(ATTNFUSE_ATTR(tensor, data_ptr)().cast<uintptr_t>()),
               DType(found - known.begin()),
               {}};
  const py::tuple shape = ATTNFUSE_ATTR(tensor, shape), strides = ATTNFUSE_ATTR(tensor, stride)();
  const auto item = [](py::handle tuple, size_t n) {
    return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), n));
  };
  axes.remove_prefix(axes.size() - shape.size());
  for (size_t n = 0; n < axes.size(); ++n) {
    if (item(shape, n) == 1) continue;
    view.strides[std::string_view("bhsd").find(axes[n])] = item(strides, n) * found->second;
  }
  return view;
}

// A `Call`, and what it points to.
struct BoundCall {
  BoundCall(py::handle problem, py::handle tensors, const Extents& extents, py::handle out,
            py::handle lse)
      : layout(ATTNFUSE_ATTR(problem, layout).cast<std::string>()) {
    const auto size = [](py::handle value) { return value.cast<int64_t>(); };
    const auto size_or = [](py::handle value, int64_t none) {
      return value.is_none() ? none : value.cast<int64_t>();
    };
    std::ranges::replace(layout, 't', 's');
    const int64_t page_size = size_or(ATTNFUSE_ATTR(problem, page_size), 0);
    const std::string_view kv_layout = page_size ? std::string_view("bhsd") : layout;
    for (py::handle bias : ATTNFUSE_ATTR(tensors, biases)) biases.push_back(to_view(bias, "bhsd"));

    call = {
        .batch = size(ATTNFUSE_ATTR(problem, batch)),
        .q_heads = size(ATTNFUSE_ATTR(problem, q_heads)),
        .kv_heads = size(ATTNFUSE_ATTR(problem, kv_heads)),
        .max_q_len = size(ATTNFUSE_ATTR(problem, q_len)),
        .max_kv_len = size(ATTNFUSE_ATTR(problem, kv_len)),
        .head_dim = size(ATTNFUSE_ATTR(problem, head_dim)),
        .v_head_dim = size(ATTNFUSE_ATTR(problem, v_head_dim)),
        .scale = ATTNFUSE_ATTR(problem, scale).cast<float>(),
        .softcap = ATTNFUSE_ATTR(problem, softcap).cast<std::optional<float>>().value_or(0),
        .left = size_or(ATTNFUSE_ATTR(problem, left), kUnbounded),
        .right = size_or(ATTNFUSE_ATTR(problem, right), kUnbounded),
        .bottom_right = ATTNFUSE_ATTR(problem, align).cast<std::string>() == "bottom_right",
        .dropout = ATTNFUSE_ATTR(problem, dropout).cast<double>(),
        .seed = static_cast<uint64_t>(size_or(ATTNFUSE_ATTR(tensors, seed), 0)),
        .q = to_view(ATTNFUSE_ATTR(tensors, q), layout),
        .k = to_view(ATTNFUSE_ATTR(tensors, k), kv_layout),
        .v = to_view(ATTNFUSE_ATTR(tensors, v), kv_layout),
        .out = to_view(out, layout),
        .lse = to_view(lse, "bhs"),
        .alibi = to_view(ATTNFUSE_ATTR(tensors, alibi), "bh"),
        .sinks = to_view(ATTNFUSE_ATTR(tensors, sinks), "h"),
        .mask = to_view(ATTNFUSE_ATTR(tensors, mask), "bhsd"),
        .biases = biases.data(),
        .bias_count = static_cast<int>(biases.size()),
        .reset_after = static_cast<int>(size_or(ATTNFUSE_ATTR(problem, reset_after), -1)),
        .page_table = to_view(ATTNFUSE_ATTR(tensors, page_table), "bs"),
        .page_size = page_size,
    };
    if (!call.q_heads || !call.max_q_len) call.batch = 0;  // An empty call may have any batch.
    sequences.assign(call.batch, {0, call.max_q_len, 0, call.max_kv_len});
    for (int64_t b = 0; extents && b < call.batch; ++b) {
      const auto& [q_start, q_len, kv_start, kv_len] = extents->at(b);
      sequences[b] = {q_start, q_len, kv_start, kv_len};
    }
    call.sequences = sequences.data();
    for (const Sequence& each : sequences) call.longest_kv = std::max(call.longest_kv, each.kv_len);
  }
  BoundCall(const BoundCall&) = delete;

  std::string layout;
  std::vector<View> biases;
  std::vector<Sequence> sequences;
  Call call;
};

}  // namespace attnfuse
