// A CUDA runtime that describes five chips and runs nothing. What it leaves out simply succeeds.
#include <cstdlib>

#include "driver_types.h"

namespace {
constexpr int kArchs[] = {80, 89, 90, 100, 120};
int current = 0;
}  // namespace

extern "C" {

int cudaGetDeviceCount(int* count) { return *count = sizeof kArchs / sizeof *kArchs, 0; }
int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaDriverGetVersion(int* version) { return *version = 13020, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = 13020, 0; }
int cudaMalloc(void** memory, size_t bytes) { return *memory = std::aligned_alloc(512, bytes), 0; }

int cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* chip, int device) {
  *chip = {};
  chip->major = kArchs[device] / 10, chip->minor = kArchs[device] % 10;
  chip->warpSize = 32, chip->multiProcessorCount = 100, chip->maxThreadsPerMultiProcessor = 2048;
  return 0;
}
}
