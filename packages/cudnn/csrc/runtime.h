// What the extension needs of the CUDA runtime. It links a private copy, statically, which shares
// the driver's primary contexts with torch's.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace attnfuse {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

// The caller has made this torch's current device, but a new thread may have no context yet.
inline void use_device(int device) { check_cuda(cudaSetDevice(device)); }

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

// Lets this thread allocate and load kernels while a stream is being captured into a CUDA graph.
// Both calls fail where there is no driver, and then there is no capture either.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace attnfuse
