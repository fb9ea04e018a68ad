// The interface between the module and the kernel builds: plain data and function pointers only.
//
// The other headers are compiled once per instruction set. They keep their code in an unnamed
// namespace and use no STL, or the linker could hand one build's copy of a function to another.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace attnfuse {

enum class DType : int {
  kFloat32,
  kBFloat16,
  kFloat16,
  kBool,
  kInt64,
  kInt32,
  kInt8,
  kFloat8,
  kInt16,
  kUInt8
};

// A tensor of up to four axes, with strides in bytes. A broadcast axis has stride 0, and an absent
// tensor has no data.
struct View {
  char* data;
  DType dtype;
  int64_t strides[4];
  const View* scales;  // For 8-bit keys and values: a float32 factor for each row.
  const View* center;  // For such keys: [batch, head, dim], added to rows whose factor is negative.
};

// One sequence of the batch. The starts are 0 unless sequences are packed or left-padded.
struct Sequence {
  int64_t q_start, q_len, kv_start, kv_len;
};

// Longer than any sequence, yet safe to add to a position.
constexpr int64_t kUnbounded = int64_t{1} << 40;

// A row of `sparse_runs`, which attnfuse_core/sparse.py describes.
struct MaskRun {
  int32_t list, begin, end;
  uint32_t word;
};

// The operations of attnfuse_core/score_program.py, as attnfuse_cpu/programs.py lowers them: each
// read is a load from a `Source`. `spread` and `torch_math` are the kernel's own.
// clang-format off
#define ATTNFUSE_OPERATIONS(X)                                                                   \
  X(score) X(batch) X(head) X(query) X(key) X(real) X(whole) X(size) X(select) X(load)           \
  X(int_load) X(abs) X(exp) X(expm1) X(log) X(log2) X(log10) X(log1p) X(sqrt) X(sigmoid) X(erf)  \
  X(sin) X(cos) X(tan) X(atan) X(sinh) X(cosh) X(tanh) X(floor) X(round) X(to_float16)           \
  X(to_bfloat16) X(add) X(sub) X(mul) X(div) X(fmod) X(pow) X(fma) X(less) X(less_equal)         \
  X(equal) X(where) X(int_abs) X(int_add) X(int_sub) X(int_mul) X(int_floor_div) X(int_and)      \
  X(int_or) X(int_xor) X(int_less) X(int_less_equal) X(int_equal) X(int_where) X(to_float)       \
  X(to_int) X(index) X(spread) X(int_spread) X(result) X(slope) X(scatter) X(bad_index)          \
  X(bad_divisor) X(torch_math)
// clang-format on
#define ATTNFUSE_ENUMERATOR(name) name,
enum class Operation : int64_t { ATTNFUSE_OPERATIONS(ATTNFUSE_ENUMERATOR) };

// Registers from 0 up are narrow, and those below 0 are wide (interpreter.h).
struct Instruction {
  Operation operation;
  int64_t result, operands[3];
  // By operation: a constant (perhaps a double's bits), an exactness flag, a source and its axis,
  // or the address and mode of `torch_math`.
  int64_t literal, detail;
};

// As attnfuse_cpu/programs.py writes it. The instructions follow in memory.
struct Program {
  int64_t narrow_registers, wide_registers, reads_scores;
  int64_t is_exact;       // whether any instruction is
  int64_t keyless, size;  // The first `keyless` instructions give the same for every key.

  const Instruction* code() const { return reinterpret_cast<const Instruction*>(this + 1); }
};

// The first thing that a score program did wrong.
struct Fault {
  enum Kind { kNone, kIndex, kDivisor } kind;
  int64_t index, size;
};

// A tensor that a score program reads in place. Strides and offsets count elements.
struct Source {
  struct Axis {
    int64_t size, stride;
  };
  const char* data;
  DType dtype;
  const Axis* axes;
  int64_t count, extent;  // how many elements it has, and one past the greatest offset
};

// A traced `score_mod`. Without one, `main` is null.
struct ScoreMod {
  // `main` gives the result, and in backward the slope too. `second` has the checks in forward. In
  // backward it has the gradients of the sources.
  const Program *main, *second;
  const Source* sources;  // `score_floats`, `score_ints`, and then each of `captured`
  Fault* fault;
};

struct Call {
  int64_t batch, q_heads, kv_heads, max_q_len, max_kv_len, head_dim, v_head_dim;
  int64_t group;  // the query heads of each KV head
  const Sequence* sequences;
  int64_t longest_kv;  // In a cache, this may be far below `max_kv_len`.

  float scale;
  float softcap;        // 0 for none
  int64_t left, right;  // how far a query sees on each side of its diagonal
  bool bottom_right;
  double dropout;
  uint64_t seed;

  View q, k, v, out;  // [batch, head, position, dim]
  View lse;           // [batch, head, position]
  View alibi, sinks;  // [batch, head]
  View mask;          // [batch, head, query, key], like each bias
  const View* biases;
  int bias_count;
  int reset_after;  // how many biases come before a mask that resets scores; -1 if the mask hides
  View page_table;  // [batch, page]. With one, the batch axis of k and v counts pages.
  int64_t page_size;
  View sparse_queries;  // [batch, head, query, field]
  const MaskRun* sparse_runs;
  int64_t sparse_run_count;
  ScoreMod score_mod;
  bool batch_invariant;  // whether only a sequence's own sizes may decide the order of its sums
  bool is_on_zen4;
};

// What backward reads and writes besides the `Call`.
struct Gradients {
  View out, lse;  // incoming
  View q, k, v;   // Like their inputs. The kernel writes each row that belongs to a sequence.
  // Float32 accumulators for the gradients of k and v. In float32 they are `k` and `v` themselves.
  View k_sum, v_sum;
  // The rest are float32, start as zeros, and have no data unless they are wanted.
  View alibi, sinks;   // like `lse`: each query's share
  const View* biases;  // like `Call::biases`, or like `lse` for one that is the same for all keys
  // [source][copy][element]: a score program's gradients, in copies so that tasks don't contend.
  double* const* source_sums;
  int64_t source_sum_copies;  // 0 if none is wanted
  bool partial;  // whether `lse` and `out` cover other keys too, so can't be recomputed
};

// Runs `task(job, index, scratch)` once for each index, handing indices out in order. Each thread
// has `scratch_bytes` of its own, aligned to a cache line.
struct Pool {
  using Task = void (*)(const void* job, int64_t index, char* scratch);
  int threads;
  void (*run)(const Pool& pool, int64_t tasks, size_t scratch_bytes, Task task, const void* job);
};

enum CpuFeature : unsigned { kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 4, kAmx = 8 };

// The kernel, compiled for one instruction set.
struct Build {
  const char* name;
  unsigned needs;  // CpuFeature bits
  void (*forward)(const Call& call, const Pool& pool);
  void (*backward)(const Call& call, const Gradients& gradients, const Pool& pool);
  // Forward, with tangents. `tangent` is the same call with each tensor's tangent in its place.
  // One with no data is zero, but each bias needs one. Its mask may only reset.
  void (*tangents)(const Call& call, const Call& tangent, const Pool& pool);
  // Keeps every thread's multiply-add units full for a while; returns the FLOP done.
  double (*saturate)(DType dtype, int64_t steps, const Pool& pool);
};

}  // namespace attnfuse
