// torch's tensors, through its stable C ABI. Each extension's csrc/ has a link to this file.
//
// The functions are looked up in the torch that Python has loaded. A binary therefore needs none of
// torch's headers or libraries to build, and runs on torch 2.11 and every later one.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace attnfuse {

namespace py = pybind11;

struct TorchAbi {
  using Handle = struct OpaqueTensor*;
  using Status = int32_t;  // 0 for success
  template <class T>
  using Getter = Status (*)(Handle, T*);

  // An extension calls this as it is imported, before any other thread can.
  static const TorchAbi& get() {
    static const TorchAbi* const abi = new TorchAbi;  // Never freed: Python may be gone by then.
    return *abi;
  }

  // The code of a dtype, a layout or a kind of device, such as "dtype_float32".
  int32_t code(const std::string& name) const { return Symbol(*this, "aoti_torch_" + name).call(); }

 private:
  struct Symbol {
    Symbol(const TorchAbi& abi, const std::string& name, bool required = true)
        : address(dlsym(abi.library_, name.c_str())) {
      if (required && !address) throw py::import_error("attnfuse needs torch 2.11 or later");
    }
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
    int32_t call() const { return reinterpret_cast<int32_t (*)()>(address)(); }
    void* address;
  };

  static void* loaded_library(const py::module_& torch) {
    const auto stem = py::list(torch.attr("__path__"))[0].cast<std::string>() + "/lib/libtorch_cpu";
    for (const char* suffix : {".so", ".dylib"}) {
      if (void* library = dlopen((stem + suffix).c_str(), RTLD_LAZY | RTLD_NOLOAD)) return library;
    }
    throw py::import_error("attnfuse can't find " + stem + " among the loaded libraries");
  }

  const py::module_ torch_ = py::module_::import("torch");
  void* const library_ = loaded_library(torch_);

 public:
  const py::object tensor_type = torch_.attr("Tensor");
  const int32_t cpu = code("device_type_cpu"), cuda = code("device_type_cuda");
  const int32_t strided = code("layout_strided");

  const Getter<int64_t> dim = Symbol(*this, "aoti_torch_get_dim");
  const Getter<int64_t*> sizes = Symbol(*this, "aoti_torch_get_sizes");
  const Getter<int64_t*> strides = Symbol(*this, "aoti_torch_get_strides");
  const Getter<int32_t> dtype = Symbol(*this, "aoti_torch_get_dtype");
  const Getter<int32_t> layout = Symbol(*this, "aoti_torch_get_layout");
  const Getter<int32_t> device_type = Symbol(*this, "aoti_torch_get_device_type");
  const Getter<int32_t> device_index = Symbol(*this, "aoti_torch_get_device_index");
  const Getter<int64_t> storage_bytes = Symbol(*this, "aoti_torch_get_storage_size");
  const Getter<int64_t> storage_offset = Symbol(*this, "aoti_torch_get_storage_offset");
  const Getter<const void*> data = Symbol(*this, "torch_get_const_data_ptr");
  size_t (*const element_size)(int32_t dtype) = Symbol(*this, "aoti_torch_dtype_element_size");
  Status (*const release)(Handle) = Symbol(*this, "aoti_torch_delete_tensor_object");
  Status (*const empty)(int64_t dim, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                        int32_t device_type, int32_t device_index,
                        Handle*) = Symbol(*this, "aoti_torch_empty_strided");
  bool (*const grad_mode)() = Symbol(*this, "aoti_torch_grad_mode_is_enabled");
  Status (*const threads)(uint32_t*) = Symbol(*this, "torch_get_num_threads");
  Status (*const parallel_for)(int64_t begin, int64_t end, int64_t grain,
                               void (*body)(int64_t, int64_t, void*),
                               void* context) = Symbol(*this, "torch_parallel_for");

  // A new handle, which the caller releases.
  Handle from_python(py::handle tensor) const {
    Handle handle = nullptr;
    if (!from_python_) {
      handle = static_cast<Handle>(py::capsule(old_from_python_(tensor)).get_pointer());
    } else if (from_python_(tensor.ptr(), &handle) != 0) {
      throw py::type_error("attnfuse expected a tensor");
    }
    return handle;
  }

  py::object to_python(Handle handle) const {
    if (!to_python_) return old_to_python_(py::capsule(handle));
    PyObject* tensor = nullptr;
    if (to_python_(handle, nullptr, &tensor) != 0) throw std::bad_alloc();
    return py::reinterpret_steal<py::object>(tensor);
  }

 private:
  // These two joined the stable ABI in torch 2.14. The releases before it will never change, so
  // there it is safe to use the private functions with which Inductor's C++ does the same.
  Status (*const from_python_)(void*, Handle*) = Symbol(*this, "torch_tensor_from_pyobject", false);
  Status (*const to_python_)(Handle, void*, PyObject**) = Symbol(*this, "torch_tensor_to_pyobject",
                                                                 false);
  py::object before_2_14(const char* name) const {
    return from_python_ ? py::object() : torch_.attr("_C").attr("_aoti").attr(name);
  }
  const py::object old_from_python_ = before_2_14("unsafe_alloc_void_ptr_from_tensor");
  const py::object old_to_python_ = before_2_14("alloc_tensor_by_stealing_from_void_ptr");
};

// Holds a tensor alive. Make and destroy it while holding the GIL.
class TorchTensor {
 public:
  explicit TorchTensor(py::handle tensor) : handle_(abi().from_python(tensor)) {}
  TorchTensor(const TorchTensor&) = delete;
  ~TorchTensor() { abi().release(handle_); }

  // Uninitialised, on the CPU.
  TorchTensor(std::span<const int64_t> sizes, const int64_t* strides, int32_t dtype) {
    if (abi().empty(sizes.size(), sizes.data(), strides, dtype, abi().cpu, 0, &handle_) != 0) {
      throw std::runtime_error("attnfuse can't allocate memory for its result");
    }
  }

  py::object to_python() const { return abi().to_python(handle_); }

  std::span<const int64_t> sizes() const { return {read(abi().sizes), size_t(read(abi().dim))}; }
  const int64_t* strides() const { return read(abi().strides); }
  int32_t dtype() const { return read(abi().dtype); }
  int32_t device_type() const { return read(abi().device_type); }
  int32_t device_index() const { return read(abi().device_index); }
  int64_t element_size() const { return abi().element_size(dtype()); }
  // False for a sparse tensor, and for a nested one, which has a strided layout but no sizes.
  bool is_dense() const {
    int64_t* sizes;
    return read(abi().layout) == abi().strided && abi().sizes(handle_, &sizes) == 0;
  }
  char* data() const { return static_cast<char*>(const_cast<void*>(read(abi().data))); }

  // Whether there is memory behind each element. FSDP frees a storage and keeps its sizes, and
  // zero tensors and those of torch.func never had any.
  bool holds_its_elements() const {
    const std::span<const int64_t> extents = sizes();
    const int64_t *steps = strides(), offset = read(abi().storage_offset);
    __int128 last = offset;
    for (size_t n = 0; n < extents.size(); ++n) {
      if (extents[n] == 0) return true;
      last += __int128(extents[n] - 1) * steps[n];
    }
    int64_t bytes;
    const void* first;
    if (abi().storage_bytes(handle_, &bytes) != 0 || last >= bytes / element_size()) return false;
    // A storage with no memory gives null, plus the offset.
    return abi().data(handle_, &first) == 0 && first &&
           reinterpret_cast<intptr_t>(first) != offset * element_size();
  }

 private:
  static const TorchAbi& abi() { return TorchAbi::get(); }

  template <class T>
  T read(TorchAbi::Getter<T> getter) const {
    T value;
    if (getter(handle_, &value) != 0) throw py::type_error("attnfuse expected a dense tensor");
    return value;
  }

  TorchAbi::Handle handle_;
};

}  // namespace attnfuse
