#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "kernels.h"
#include "runtime.h"

namespace attnfuse {
namespace {

// A kernel is `extent`, the rows that it covers, and `run`, the work of one lane on one row.
struct Extent {
  const View& rows;
  int lanes;
};

struct Index {
  int b, h, i, lane;
};

// Sixteen bytes of a row of q, k, v or the like.
struct alignas(16) Chunk {
  static constexpr int kSize = 8;
  uint16_t bits[kSize];
};

template <typename T>
ATTNFUSE_ANYWHERE T& at(void* address) {
  return *static_cast<T*>(address);
}

ATTNFUSE_ANYWHERE float widen(uint16_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return __half2float(__half_raw{bits});
  return __bfloat162float(__nv_bfloat16_raw{bits});
}

ATTNFUSE_ANYWHERE uint16_t narrow(float x, DType dtype) {
  if (dtype == DType::kFloat16) return __half_raw(__float2half(x)).x;
  return __nv_bfloat16_raw(__float2bfloat16(x)).x;
}

ATTNFUSE_ANYWHERE Chunk& chunk(char* row, int index) {
  return at<Chunk>(row + sizeof(Chunk) * index);
}

ATTNFUSE_ANYWHERE int chunks(const View& view) { return view.shape[3] / Chunk::kSize; }

ATTNFUSE_ANYWHERE float log_add_exp(float a, float b) {
  const float larger = fmaxf(a, b);
  return larger == -INFINITY ? larger : larger + log1pf(expf(fminf(a, b) - larger));
}

// A shift of -0 marks a row that the bias hides whole. cuDNN subtracts it to no effect.
constexpr float kHidden = -0.f;

struct Query {
  Token token;
  bool sees;  // Whether any key is visible.
  float shift;
};

ATTNFUSE_ANYWHERE Query query(const Sequences& sequences, const View& rows, const View& shifts,
                              Index index) {
  const Token token = sequences.queries.token(rows, index.b, index.i);
  if (sequences.partners(false, token).empty()) return {token, false, 0};
  if (!shifts.data) return {token, true, 0};
  const float shift = at<float>(shifts.row(token.sequence, index.h, token.position));
  return {token, shift != 0 || !signbit(shift), shift};
}

// A sequence that is empty on one side is made empty on both: that is how cuDNN skips one.
Extent extent(const WriteLengths& k) { return {k.q_lens, 1}; }

ATTNFUSE_ANYWHERE void run(const WriteLengths& k, Index index) {
  const int q_len = k.sequences.queries.length(index.i), kv_len = k.sequences.keys.length(index.i);
  at<int32_t>(k.q_lens.row(0, 0, index.i)) = kv_len ? q_len : 0;
  at<int32_t>(k.kv_lens.row(0, 0, index.i)) = q_len ? kv_len : 0;
}

Extent extent(const WriteOffsets& k) { return {k.offsets, 1}; }

ATTNFUSE_ANYWHERE void run(const WriteOffsets& k, Index index) {
  const Side& side = k.sequences.side(k.of_keys);
  const int start = side.start(index.i < side.batch ? index.i : side.batch);
  at<int64_t>(k.offsets.row(0, 0, index.i)) = start * k.token_stride;
}

Extent extent(const CopyRows& k) { return {k.target, kRowLanes}; }

ATTNFUSE_ANYWHERE void run(const CopyRows& k, Index index) {
  const Side& side = k.sequences.side(k.of_keys);
  const Token token = side.token(k.target, index.b, index.i);
  const bool live = !k.sequences.partners(k.of_keys, token).empty();
  char* const source = live ? side.row(k.source, index.h, token) : nullptr;
  char* const target = k.target.row(index.b, index.h, index.i);
  if (source == target) return;
  for (int c = index.lane; c < chunks(k.target); c += kRowLanes) {
    chunk(target, c) = live ? chunk(source, c) : Chunk{};
  }
}

Extent extent(const FindPeaks& k) { return {k.peaks, kPeakLanes}; }

ATTNFUSE_ANYWHERE void run(const FindPeaks& k, Index index) {
  const Range keys = k.sequences.partners(false, {index.b, index.i});
  float peak = -INFINITY;
  for (int64_t j = keys.begin + index.lane; j < keys.end; j += kPeakLanes) {
    char* const entry = k.bias.row(index.b, index.h, index.i) + j * k.bias.strides[3];
    const bool wide = k.bias.dtype == DType::kFloat32;
    peak = fmaxf(peak, wide ? at<float>(entry) : widen(at<uint16_t>(entry), k.bias.dtype));
  }
  at<float[kPeakLanes]>(k.peaks.row(index.b, index.h, index.i))[index.lane] = peak;
}

Extent extent(const ChooseShifts& k) { return {k.shifts, 1}; }

ATTNFUSE_ANYWHERE void run(const ChooseShifts& k, Index index) {
  constexpr float kHarmless = 256;  // float32 still holds such scores to 3e-5.
  float peak = -INFINITY;
  for (const float lane : at<float[kPeakLanes]>(k.peaks.row(index.b, index.h, index.i))) {
    peak = fmaxf(peak, lane);
  }
  at<float>(k.shifts.row(index.b, index.h, index.i)) =
      peak == -INFINITY ? kHidden : (fabsf(peak) > kHarmless ? peak : 0);
}

Extent extent(const FinishRows& k) { return {k.out, kRowLanes}; }

ATTNFUSE_ANYWHERE void run(const FinishRows& k, Index index) {
  const Side& side = k.sequences.queries;
  const auto [token, sees, shift] = query(k.sequences, k.out, k.shifts, index);
  const bool has_sink = k.sinks.data && token.position < side.length(token.sequence);
  const float sink = has_sink ? at<float>(k.sinks.row(0, index.h, 0)) : -INFINITY;
  const float stat = sees ? at<float>(side.row(k.stats, index.h, token)) : -INFINITY;
  const float shifted_lse = log_add_exp(stat, sink - shift);
  if (index.lane == 0) {
    at<float>(k.lse.row(index.b, index.h, index.i)) =
        k.keep_shift ? shifted_lse : log_add_exp(stat + shift, sink);
  }

  char* const source = sees ? side.row(k.raw_out, index.h, token) : nullptr;
  char* const target = k.out.row(index.b, index.h, index.i);
  if (source == target && !has_sink) return;
  const float share = expf(stat - shifted_lse);  // What the sink leaves to the keys.
  for (int c = index.lane; c < chunks(k.out); c += kRowLanes) {
    Chunk values = sees ? chunk(source, c) : Chunk{};
    if (sees && has_sink) {
      for (uint16_t& x : values.bits) x = narrow(share * widen(x, k.out.dtype), k.out.dtype);
    }
    chunk(target, c) = values;
  }
}

Extent extent(const RestoreStats& k) { return {k.stats, 1}; }

ATTNFUSE_ANYWHERE void run(const RestoreStats& k, Index index) {
  constexpr float kHuge = 1e30f;  // exp(score - kHuge) is 0, where -inf would give NaN.
  const Query row = query(k.sequences, k.stats, k.shifts, index);
  at<float>(k.stats.row(index.b, index.h, index.i)) =
      row.sees ? at<float>(k.sequences.queries.row(k.lse, index.h, row.token)) : kHuge;
}

Extent extent(const SinkGradient& k) { return {k.out, kRowLanes}; }

ATTNFUSE_ANYWHERE void run(const SinkGradient& k, Index index) {
  const auto [b, h, i, lane] = index;
  const Query row = query(k.sequences, k.out, k.shifts, index);
  float term = 0;
  if (row.sees) {
    for (int c = lane; c < chunks(k.out); c += kRowLanes) {
      const Chunk out = chunk(k.out.row(b, h, i), c), grad = chunk(k.grad_out.row(b, h, i), c);
      for (int d = 0; d < Chunk::kSize; ++d) {
        term -= widen(out.bits[d], k.out.dtype) * widen(grad.bits[d], k.out.dtype);
      }
    }
    term *= expf(at<float>(k.sinks.row(0, h, 0)) - row.shift - at<float>(k.lse.row(b, h, i)));
  }
  at<float[kRowLanes]>(k.terms.row(b, h, i))[lane] = term;
}

template <typename Kernel>
__global__ void over_rows(const __grid_constant__ Kernel kernel, int length) {
  const int i = blockIdx.x * blockDim.y + threadIdx.y;
  if (i < length) run(kernel, {int(blockIdx.z), int(blockIdx.y), i, int(threadIdx.x)});
}

}  // namespace

template <typename Kernel>
void launch(const Kernel& kernel, Stream stream) {
  const Extent all = extent(kernel);
  const int batch = all.rows.shape[0], heads = all.rows.shape[1], length = all.rows.shape[2];
  if (stream.device < 0) {
    for (int b = 0; b < batch; ++b)
      for (int h = 0; h < heads; ++h)
        for (int i = 0; i < length; ++i)
          for (int lane = 0; lane < all.lanes; ++lane) run(kernel, {b, h, i, lane});
    return;
  }
  if (!batch || !heads || !length) return;
  use_device(stream.device);
  const dim3 block(all.lanes, 256 / all.lanes);
  const dim3 grid((length + block.y - 1) / block.y, heads, batch);
  over_rows<<<grid, block, 0, reinterpret_cast<cudaStream_t>(stream.handle)>>>(kernel, length);
  check_cuda(cudaGetLastError());
}

template void launch(const WriteLengths&, Stream);
template void launch(const WriteOffsets&, Stream);
template void launch(const CopyRows&, Stream);
template void launch(const FindPeaks&, Stream);
template void launch(const ChooseShifts&, Stream);
template void launch(const FinishRows&, Stream);
template void launch(const RestoreStats&, Stream);
template void launch(const SinkGradient&, Stream);

int driver_version() {
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version));
  return version;
}

int runtime_version() { return CUDART_VERSION; }

}  // namespace attnfuse
