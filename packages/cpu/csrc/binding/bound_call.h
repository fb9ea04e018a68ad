// Reads a `Call` out of attnfuse_core's `Problem` and `Tensors`.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "../abi.h"
#include "../torch_abi.h"

// A field of a named tuple, whose position is looked up only once: a call reads about forty.
#define ATTNFUSE_FIELD(record, name)                                                        \
  [](pybind11::handle tuple) -> pybind11::handle {                                          \
    static const auto position = tuple.attr("_fields").attr("index")(#name).cast<size_t>(); \
    return PyTuple_GET_ITEM(tuple.ptr(), position);                                         \
  }(record)

namespace attnfuse {

// torch's code for a `DType`.
inline int32_t code_of(DType dtype) {
  static const auto codes = [] {
    const auto code = [](std::string name) { return TorchAbi::get().code("dtype_" + name); };
    return std::array{code("float32"), code("bfloat16"), code("float16"), code("bool"),
                      code("int64"),   code("int32"),    code("int8"),    code("float8_e4m3fn"),
                      code("int16"),   code("uint8")};
  }();
  return codes[int(dtype)];
}

inline DType dtype_of(const TorchTensor& tensor) {
  for (int n = 0, code = tensor.dtype(); n <= int(DType::kUInt8); ++n) {
    if (code_of(DType(n)) == code) return DType(n);
  }
  throw py::type_error("the CPU kernel was given a dtype that it refuses");
}

// Puts the tensor's `axes` in the order "bhsd". Those that are missing or of size 1 broadcast.
// A tensor with fewer dimensions than `axes` has the last of them, as in broadcasting.
inline View to_view(const TorchTensor& tensor, std::string_view axes) {
  View view = {tensor.data(), dtype_of(tensor), {}};
  const auto sizes = tensor.sizes();
  const int64_t *strides = tensor.strides(), bytes = tensor.element_size();
  axes = axes.substr(axes.size() - sizes.size());
  for (size_t n = 0; n < axes.size(); ++n) {
    if (sizes[n] != 1) view.strides[std::string_view("bhsd").find(axes[n])] = strides[n] * bytes;
  }
  return view;
}

inline View to_view(py::handle tensor, std::string_view axes) {
  return tensor.is_none() ? View{} : to_view(TorchTensor(tensor), axes);
}

// A `Call` but for its outputs, and what it points to.
struct BoundCall {
  // `programs` is None, or the bytes of `ScoreMod::main` and `second`.
  BoundCall(py::handle problem, py::handle tensors, py::handle programs = Py_None)
      : layout(ATTNFUSE_FIELD(problem, layout).cast<std::string_view>()) {
    const auto size = [](py::handle value) { return value.cast<int64_t>(); };
    const auto size_or = [](py::handle value, int64_t none) {
      return value.is_none() ? none : value.cast<int64_t>();
    };
    std::ranges::replace(layout, 't', 's');
    const int64_t page_size = size_or(ATTNFUSE_FIELD(problem, page_size), 0);
    const std::string_view kv_layout = page_size ? std::string_view("bhsd") : layout;
    for (py::handle bias : ATTNFUSE_FIELD(tensors, biases)) biases.push_back(to_view(bias, "bhsd"));
    const py::handle softcap = ATTNFUSE_FIELD(problem, softcap);
    const View seed = to_view(ATTNFUSE_FIELD(tensors, seed), "");

    call = {
        .batch = size(ATTNFUSE_FIELD(problem, batch)),
        .q_heads = size(ATTNFUSE_FIELD(problem, q_heads)),
        .kv_heads = size(ATTNFUSE_FIELD(problem, kv_heads)),
        .max_q_len = size(ATTNFUSE_FIELD(problem, q_len)),
        .max_kv_len = size(ATTNFUSE_FIELD(problem, kv_len)),
        .head_dim = size(ATTNFUSE_FIELD(problem, head_dim)),
        .v_head_dim = size(ATTNFUSE_FIELD(problem, v_head_dim)),
        .scale = ATTNFUSE_FIELD(problem, scale).cast<float>(),
        .softcap = softcap.is_none() ? 0 : softcap.cast<float>(),
        .left = size_or(ATTNFUSE_FIELD(problem, left), kUnbounded),
        .right = size_or(ATTNFUSE_FIELD(problem, right), kUnbounded),
        .bottom_right = ATTNFUSE_FIELD(problem, align).cast<std::string_view>() == "bottom_right",
        .dropout = ATTNFUSE_FIELD(problem, dropout).cast<double>(),
        .seed = static_cast<uint64_t>(seed.data ? integer_at(seed, 0) : 0),
        .q = to_view(ATTNFUSE_FIELD(tensors, q), layout),
        .k = to_view(ATTNFUSE_FIELD(tensors, k), kv_layout),
        .v = to_view(ATTNFUSE_FIELD(tensors, v), kv_layout),
        .alibi = to_view(ATTNFUSE_FIELD(tensors, alibi), "bh"),
        .sinks = to_view(ATTNFUSE_FIELD(tensors, sinks), "h"),
        .mask = to_view(ATTNFUSE_FIELD(tensors, mask), "bhsd"),
        .biases = biases.data(),
        .bias_count = static_cast<int>(biases.size()),
        .reset_after = static_cast<int>(size_or(ATTNFUSE_FIELD(problem, reset_after), -1)),
        .page_table = to_view(ATTNFUSE_FIELD(tensors, page_table), "bs"),
        .page_size = page_size,
        .batch_invariant = ATTNFUSE_FIELD(problem, batch_invariant).ptr() == Py_True,
    };
    call.group = call.kv_heads ? call.q_heads / call.kv_heads : 1;
    if (!call.q_heads || !call.max_q_len) call.batch = 0;  // An empty call may have any batch.
    read_sequences(tensors, call.batch);
    if (!ATTNFUSE_FIELD(tensors, k_scale).is_none()) {
      call.k.scales = &(k_scales = to_view(ATTNFUSE_FIELD(tensors, k_scale), kv_layout));
      call.v.scales = &(v_scales = to_view(ATTNFUSE_FIELD(tensors, v_scale), kv_layout));
      k_center = to_view(ATTNFUSE_FIELD(tensors, k_center), "bhd");
      if (k_center.data) call.k.center = &k_center;
    }
    if (!ATTNFUSE_FIELD(tensors, sparse_runs).is_none()) read_sparse_mask(tensors);
    if (!programs.is_none()) read_score_mod(tensors, programs);
  }
  BoundCall(const BoundCall&) = delete;

  std::string_view lse_axes() const { return layout.size() == 4 ? "bhs" : "hs"; }

  void raise_any_fault() const {
    if (fault.kind == Fault::kIndex) {
      throw py::index_error("score_mod's index " + std::to_string(fault.index) +
                            " is out of bounds for an axis of size " + std::to_string(fault.size));
    }
    if (fault.kind == Fault::kDivisor) {
      py::set_error(PyExc_ZeroDivisionError, "score_mod divides an integer by 0");
      throw py::error_already_set();
    }
  }

  static int64_t integer_at(const View& view, int64_t index) {
    const char* at = view.data + index * view.strides[0];
    return view.dtype == DType::kInt32 ? *reinterpret_cast<const int32_t*>(at)
                                       : *reinterpret_cast<const int64_t*>(at);
  }

  void read_sequences(py::handle tensors, int64_t batch) {
    const View q_lens = to_view(ATTNFUSE_FIELD(tensors, q_lens), "b");
    const View kv_lens = to_view(ATTNFUSE_FIELD(tensors, kv_lens), "b");
    const View kv_starts = to_view(ATTNFUSE_FIELD(tensors, kv_starts), "b");
    const View q_offsets = to_view(ATTNFUSE_FIELD(tensors, cu_seqlens_q), "b");
    const View kv_offsets = to_view(ATTNFUSE_FIELD(tensors, cu_seqlens_kv), "b");
    pads_queries = q_lens.data || q_offsets.data;
    pads_keys = kv_lens.data || kv_offsets.data || !call.batch;
    sequences.resize(batch);
    for (int64_t b = 0; b < batch; ++b) {
      const auto [q_start, q_len] = extent(b, call.max_q_len, q_lens, q_offsets);
      const auto [kv_start, kv_len] = extent(b, call.max_kv_len, kv_lens, kv_offsets);
      const int64_t padding =
          kv_starts.data ? std::clamp<int64_t>(integer_at(kv_starts, b), 0, kv_len) : 0;
      sequences[b] = {q_start, q_len, kv_start + padding, kv_len - padding};
      call.longest_kv = std::max(call.longest_kv, sequences[b].kv_len);
    }
    call.sequences = sequences.data();
  }

  std::string layout;
  std::vector<View> biases;
  std::vector<Sequence> sequences;
  std::vector<Source> sources;
  std::vector<std::vector<Source::Axis>> source_axes;
  Call call;
  View k_scales, v_scales, k_center;
  Fault fault = {};
  // Whether there may be rows that belong to no sequence, which the kernel does not write.
  bool pads_queries, pads_keys;

 private:
  // Where one sequence's queries, or its keys, start and how many there are.
  static std::array<int64_t, 2> extent(int64_t b, int64_t longest, const View& lens,
                                       const View& offsets) {
    const int64_t start = offsets.data ? integer_at(offsets, b) : 0;
    const int64_t room = offsets.data ? integer_at(offsets, b + 1) - start : longest;
    return {start, lens.data ? integer_at(lens, b) : room};
  }

  void read_sparse_mask(py::handle tensors) {
    call.sparse_queries = to_view(ATTNFUSE_FIELD(tensors, sparse_queries), "bhsd");
    const TorchTensor runs(ATTNFUSE_FIELD(tensors, sparse_runs));
    call.sparse_runs = reinterpret_cast<const MaskRun*>(runs.data());
    call.sparse_run_count = runs.sizes()[0];
  }

  void read_score_mod(py::handle tensors, py::handle programs) {
    const auto program = [&](int n) {
      const py::bytes bytes = py::reinterpret_borrow<py::tuple>(programs)[n];
      return reinterpret_cast<const Program*>(std::string_view(bytes).data());
    };
    read_source(ATTNFUSE_FIELD(tensors, score_floats));
    read_source(ATTNFUSE_FIELD(tensors, score_ints));
    if (const py::handle captured = ATTNFUSE_FIELD(tensors, captured); !captured.is_none()) {
      for (py::handle tensor : captured) read_source(tensor);
    }
    call.score_mod = {program(0), program(1), sources.data(), &fault};
  }

  void read_source(py::handle object) {
    const TorchTensor tensor(object);
    std::vector<Source::Axis>& axes = source_axes.emplace_back();
    int64_t count = 1, last = 0;
    for (const int64_t size : tensor.sizes()) {
      axes.push_back({size, tensor.strides()[axes.size()]});
      count *= size, last += (size - 1) * axes.back().stride;
    }
    sources.push_back({tensor.data(), dtype_of(tensor), axes.data(), count, count ? last + 1 : 0});
  }
};

}  // namespace attnfuse
