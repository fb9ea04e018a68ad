// Copies between tensors, of any dtype and strides, and aligned float32 scratch.
#pragma once

#include "../abi.h"
#include "simd.h"

namespace attnfuse {
namespace {

ATTNFUSE_INLINE char* address(const View& view, int64_t batch, int64_t head, int64_t position = 0,
                              int64_t last = 0) {
  const int64_t* strides = view.strides;
  return view.data + batch * strides[0] + head * strides[1] + position * strides[2] +
         last * strides[3];
}

struct Float32 {
  using Stored = Floats;
  static Floats decode(Stored x) { return x; }
  static Stored encode(Floats x) { return x; }
};
struct BFloat16 {
  using Stored = Halves;
  static Floats decode(Stored x) { return from_bfloat16(x); }
  static Stored encode(Floats x) { return to_bfloat16(x); }
};
struct Float16 {
  using Stored = Halves;
  static Floats decode(Stored x) { return from_float16(x); }
  static Stored encode(Floats x) { return to_float16(x); }
};
struct Int8 {
  using Stored = Bytes;
  static Floats decode(Stored x) { return from_int8(x); }
  static Stored encode(Floats x) { return to_int8(x); }
};
struct Float8 {
  using Stored = Bytes;
  static Floats decode(Stored x) { return from_float8(x); }
  static Stored encode(Floats x) { return to_float8(x); }
};
struct Bool {
  using Stored = Bytes;
  static Floats decode(Stored x) { return __builtin_convertvector((Ints)widen(x), Floats); }
};

template <class Type>
ATTNFUSE_INLINE void read_as(const char* from, int64_t stride, int64_t count, float* to) {
  using Stored = typename Type::Stored;
  constexpr int kSize = sizeof(Stored) / kLanes;
  int64_t n = 0;
  if (stride == kSize) {
    for (; n + kLanes <= count; n += kLanes) {
      store(to + n, Type::decode(load<Stored>(from + n * kSize)));
    }
  }
  if (stride == kSize && n < count)
    return store(to + n, Type::decode(load_first<Stored>(from + n * kSize, (count - n) * kSize)));
  for (; n < count; n += kLanes) {
    char gathered[sizeof(Stored)] = {};
    for (int64_t lane = 0; lane < min<int64_t>(kLanes, count - n); ++lane) {
      __builtin_memcpy(gathered + lane * kSize, from + (n + lane) * stride, kSize);
    }
    store(to + n, Type::decode(load<Stored>(gathered)));
  }
}

// Reads `count` elements along the view's last axis, and pads them with zeros to whole vectors.
ATTNFUSE_INLINE void read_row(const View& view, const char* from, int64_t count, float* to) {
  switch (view.dtype) {
    case DType::kFloat32:
      return read_as<Float32>(from, view.strides[3], count, to);
    case DType::kBFloat16:
      return read_as<BFloat16>(from, view.strides[3], count, to);
    case DType::kFloat16:
      return read_as<Float16>(from, view.strides[3], count, to);
    case DType::kBool:
      return read_as<Bool>(from, view.strides[3], count, to);
    default:  // Lengths and page tables are not read as rows, and 8-bit floats come with scales.
      __builtin_unreachable();
  }
}

inline void read_scaled_row(const View& view, const char* from, float scale, int64_t count,
                            float* to) {
  view.dtype == DType::kInt8 ? read_as<Int8>(from, view.strides[3], count, to)
                             : read_as<Float8>(from, view.strides[3], count, to);
  for (int64_t n = 0; n < count; n += kLanes) store(to + n, load<Floats>(to + n) * scale);
}

inline int64_t size_of_float(DType dtype) {
  return dtype == DType::kFloat32                                ? 4
         : dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2
                                                                 : 1;
}

template <class Type>
ATTNFUSE_INLINE void write_as(const float* from, float factor, int64_t count, char* to) {
  constexpr int kSize = sizeof(typename Type::Stored) / kLanes;
  int64_t n = 0;
  for (; n + kLanes <= count; n += kLanes) {
    store(to + n * kSize, Type::encode(load<Floats>(from + n) * factor));
  }
  if (n < count) {
    store_first(to + n * kSize, Type::encode(load<Floats>(from + n) * factor), (count - n) * kSize);
  }
}

// Writes `factor * from` to `count` adjacent elements of a floating-point view.
ATTNFUSE_INLINE void write_row(const View& view, const float* from, float factor, int64_t count,
                               char* to) {
  if (view.dtype == DType::kBFloat16) return write_as<BFloat16>(from, factor, count, to);
  if (view.dtype == DType::kFloat16) return write_as<Float16>(from, factor, count, to);
  write_as<Float32>(from, factor, count, to);
}

// Adds `factor * from` to a row of a float32 view. If the row is a broadcast, it gets the sum.
inline void add_row(const View& view, const float* from, float factor, int64_t count, char* to) {
  const int64_t stride = view.strides[3];
  int64_t n = 0;
  if (stride == 0) {  // The terms nearly cancel, so their sum needs more bits.
    double sum = load<float>(to);
    for (; n < count; ++n) sum += double(from[n]) * factor;
    return store(to, float(sum));
  }
  if (stride == sizeof(float)) {
    for (; n + kLanes <= count; n += kLanes, to += sizeof(Floats)) {
      store(to, fma(load<Floats>(from + n), splat(factor), load<Floats>(to)));
    }
  }
  for (; n < count; ++n, to += stride) store(to, from[n] * factor + load<float>(to));
}

// A row pitch, in floats, that spans an odd number of cache lines. With a power of two, walking
// down a column would keep hitting the same few cache sets.
constexpr int64_t padded_pitch(int64_t floats) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(floats, kLine) | 1) * kLine;
}

}  // namespace
}  // namespace attnfuse
