// Intel's AMX: eight registers, each a square of 16 by 16 words, and an instruction that multiplies
// two squares of bfloat16 pairs. A portable twin lets any machine test the code that uses it.
#pragma once

#include "../abi.h"
#include "../vectors/formats.h"
#include "../vectors/simd.h"

namespace attnfuse {
namespace {

constexpr int kSquares = 8;

#if defined(__AMX_BF16__)
// GCC 12's intrinsics don't tell the compiler which memory they touch, so this is assembly.
template <int kTo>
ATTNFUSE_INLINE void load_square(Rows from) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.pitch), "i"(kTo)
               : "memory");
}
template <int kFrom>
ATTNFUSE_INLINE void store_square(float* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(pitch), "i"(kFrom) : "memory");
}
template <int kSums>
ATTNFUSE_INLINE void clear_square() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kSums));
}
template <int kSums, int kLeft, int kRight>
ATTNFUSE_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// A thread may use the squares while this lives. torch's own kernels may count on finding the
// shapes that they set, so it puts those back.
class MatrixUnit {
 public:
  MatrixUnit() {
    static constexpr Shapes kWhole = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0" : "=m"(before_));
    asm volatile("ldtilecfg %0" ::"m"(kWhole));
  }
  ~MatrixUnit() { asm volatile("ldtilecfg %0" ::"m"(before_)); }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  Shapes before_;
};
#else
thread_local float squares[kSquares][kLanes][kLanes];

template <int kTo>
void load_square(Rows from) {
  for (int r = 0; r < kLanes; ++r) store(squares[kTo][r], load<Floats>(from.from(r).data));
}
template <int kFrom>
void store_square(float* to, int64_t pitch) {
  for (int r = 0; r < kLanes; ++r) store(to + r * pitch, load<Floats>(squares[kFrom][r]));
}
template <int kSums>
void clear_square() {
  __builtin_memset(squares[kSums], 0, sizeof squares[kSums]);
}
// It rounds as Intel's manual says: the low and the high halves are summed apart, each from zero.
template <int kSums, int kLeft, int kRight>
void add_product() {
  for (int r = 0; r < kLanes; ++r) {
    Floats low = {}, high = {};
    for (int word = 0; word < kLanes; ++word) {
      const Words left = Words{} + load<uint32_t>(&squares[kLeft][r][word]);
      const Words right = load<Words>(squares[kRight][word]);
      low += (Floats)(left << 16) * (Floats)(right << 16);
      high += (Floats)(left & 0xffff0000) * (Floats)(right & 0xffff0000);
    }
    store(squares[kSums][r], load<Floats>(squares[kSums][r]) + (low + high));
  }
}

struct MatrixUnit {};
#endif

// A pool whose tasks may use the squares.
class MatrixPool : public Pool {
 public:
  explicit MatrixPool(const Pool& inner) : Pool{inner.threads, &run_with_unit}, inner_(inner) {}

 private:
  static void run_with_unit(const Pool& pool, int64_t tasks, size_t bytes, Task task,
                            const void* job) {
    struct Inner {
      Task task;
      const void* job;
    };
    const Task with_unit = [](const void* erased, int64_t index, char* scratch) {
      [[maybe_unused]] const MatrixUnit unit;
      const auto [task, job] = *static_cast<const Inner*>(erased);
      task(job, index, scratch);
    };
    const Inner inner = {task, job};
    const Pool& threads = static_cast<const MatrixPool&>(pool).inner_;
    threads.run(threads, tasks, bytes, with_unit, &inner);
  }

  const Pool& inner_;
};

}  // namespace
}  // namespace attnfuse
