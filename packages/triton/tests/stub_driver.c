// A libcuda that loads any kernel and runs none. It shows each launch to `on_launch`.
#include <string.h>

#include "cuda.h"

void (*on_launch)(const unsigned* sizes, CUstream stream, CUfunction kernel, void** parameters);
int shared_memory;
int spilled_bytes;

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  static size_t loaded;
  *kernel = (CUfunction)++loaded;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = shared_memory;  // Triton acts on no other.
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) *value = spilled_bytes;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13020;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr*)value = address;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{(cuuint64_t)address}};
  memcpy(map->opaque + 1, shape, rank * sizeof *shape);
  memcpy(map->opaque + 6, strides, (rank - 1) * sizeof *strides);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters,
                          void** extra) {
  if (on_launch) on_launch(&config->gridDimX, config->hStream, kernel, parameters);
  return CUDA_SUCCESS;
}
