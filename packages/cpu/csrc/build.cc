// One build of the kernel. native.bzl lists the flags that this file is compiled with, once a row.
#include "abi.h"
#include "backward/backward.h"
#include "forward/forward.h"
#include "forward/tangents.h"
#include "products/ceiling.h"

#define ATTNFUSE_QUOTE(name) #name
#define ATTNFUSE_NAME_OF(name) ATTNFUSE_QUOTE(name)

namespace attnfuse {
namespace {

#if defined(__AMX_BF16__)
constexpr unsigned kNeeds = kAvx2 | kAvx512 | kAvx512Bf16 | kAmx;
#elif defined(__AVX512BF16__)
constexpr unsigned kNeeds = kAvx2 | kAvx512 | kAvx512Bf16;
#elif defined(__AVX512F__)
constexpr unsigned kNeeds = kAvx2 | kAvx512;
#elif defined(__AVX2__)
constexpr unsigned kNeeds = kAvx2;
#else
constexpr unsigned kNeeds = 0;
#endif

// Without a bfloat16 dot product, 16-bit inputs are widened to float32.
#if defined(ATTNFUSE_BFLOAT16_DOT)
using FormatForBFloat16 = BFloat16Format;
#else
using FormatForBFloat16 = Float32Format;
#endif

#if defined(ATTNFUSE_MATRIX_UNIT)
using PoolForBFloat16 = MatrixPool;
#else
using PoolForBFloat16 = const Pool&;
#endif

void forward_any(const Call& call, const Pool& pool) {
  if (call.q.dtype == DType::kBFloat16 && !call.k.scales)
    return forward<FormatForBFloat16>(call, PoolForBFloat16(pool));
  forward<Float32Format>(call, pool);
}

void backward_any(const Call& call, const Gradients& gradients, const Pool& pool) {
  if (call.q.dtype == DType::kBFloat16)
    return backward<FormatForBFloat16>(call, gradients, PoolForBFloat16(pool));
  backward<Float32Format>(call, gradients, pool);
}

void tangents_any(const Call& call, const Call& tangent, const Pool& pool) {
  if (call.q.dtype == DType::kBFloat16)
    return tangents<FormatForBFloat16>(call, tangent, PoolForBFloat16(pool));
  tangents<Float32Format>(call, tangent, pool);
}

double saturate_any(DType dtype, int64_t steps, const Pool& pool) {
  if (dtype == DType::kBFloat16) return saturate<FormatForBFloat16>(steps, PoolForBFloat16(pool));
  return saturate<Float32Format>(steps, pool);
}

}  // namespace

// Constant data: nothing in this file runs until the module has checked the CPU.
extern constinit const Build ATTNFUSE_BUILD = {ATTNFUSE_NAME_OF(ATTNFUSE_BUILD),
                                               kNeeds,
                                               forward_any,
                                               backward_any,
                                               tangents_any,
                                               saturate_any};

}  // namespace attnfuse
