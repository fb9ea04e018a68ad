// Runs a traced `score_mod` on blocks of scores. Each instruction covers a chunk of keys for a
// whole tile of queries, so that choosing the next one costs little.
//
// A wide register has a row for each key of the chunk, with queries in its lanes. A narrow one is a
// single row: of queries, which then serves every key, or of keys, which `spread` makes wide.
#pragma once

#include <math.h>

#include "../vectors/memory.h"
#include "../vectors/vector_math.h"
#include "scores.h"

namespace attnfuse {
namespace {

// The kernel flushes subnormal results to 0 on x86, which would move the edge of `exp(-x) > 0`.
class KeepSubnormals {
#if defined(__x86_64__)
 public:
  explicit KeepSubnormals(bool is_on) : saved_(is_on ? __builtin_ia32_stmxcsr() : 0) {
    if (saved_ & kFlushToZero) __builtin_ia32_ldmxcsr(saved_ & ~kFlushToZero);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlushToZero) __builtin_ia32_ldmxcsr(saved_);
  }

 private:
  static constexpr unsigned kFlushToZero = 1 << 15;
  const unsigned saved_;
#else
 public:
  explicit KeepSubnormals(bool) {}
#endif
};

class Interpreter {
 public:
  // A block has `keys` at most. Without a program, this takes no memory and does nothing.
  Interpreter(const Call& call, int64_t keys, Arena& arena)
      : mod_(call.score_mod),
        narrow_(arena.take<Row>(most(&Program::narrow_registers))),
        wide_(arena.take<Row>(most(&Program::wide_registers) * kChunkKeys)),
        inputs_(arena.take<Strip>(mod_.main ? keys : 0)) {}

  // Replaces the scores. In backward, it also multiplies `slopes` by their derivatives.
  void modify(const ScoreBlock& scores, Strip* slopes = nullptr) {
    if (!mod_.main) return;
    slopes_ = slopes, saw_bad_operand_ = false;
    run(*mod_.main, scores, true);
  }

  // Reports a bad index or divisor, unless its score is hidden. Call it after masking.
  void check(const ScoreBlock& logits) {
    if (saw_bad_operand_) run(*mod_.second, logits, false);
  }

  // Adds to the gradients of the sources, given that of the scores that `modify` last made.
  void differentiate(const ScoreBlock& gradient, double* const* sums, int64_t copy) {
    sums_ = sums, copy_ = copy;
    run(*mod_.second, gradient, false);
  }

 private:
  static constexpr int kChunkKeys = kLanes == 16 ? 8 : kTileWidth;  // A few wide registers fit L1.
  // The two wide registers that lie in a block.
  static constexpr int64_t kScores = -1, kResult = -2;
  using Int = int64_t;
  using Row = Int[kTileWidth];  // Floats take half as much.

  template <class T>
  struct Register {
    T* data;
    int64_t stride;  // 0 if it is narrow

    T* row(int n) const { return data + n * stride; }
  };

  template <class T>
  Register<T> at(int64_t number) const {
    if (number >= 0) return {reinterpret_cast<T*>(narrow_ + number), 0};
    void* const rows = number == kScores   ? (void*)incoming_
                       : number == kResult ? (void*)scores_
                                           : wide_ + (kResult - 1 - number) * kChunkKeys;
    return {static_cast<T*>(rows), kPerRow<T>};
  }
  template <class T>
  static constexpr int kPerRow = sizeof(T) == sizeof(Floats) ? kTileVectors : kTileWidth;

  int64_t most(int64_t Program::* registers) const {
    return mod_.main ? max(mod_.main->*registers, mod_.second->*registers) : 0;
  }

  __attribute__((noinline)) void run(const Program& program, const ScoreBlock& block, bool is_new) {
    const KeepSubnormals subnormals(program.is_exact);
    tile_ = &block.tile;
    const Instruction *const code = program.code(), *const end = code + program.size;
    for (const Instruction* next = code; next < code + program.keyless; ++next) execute(*next);
    for (int64_t first = 0; first < block.keys.size(); first += kChunkKeys) {
      keys_ =
          block.keys & KeyRange{block.keys.begin + first, block.keys.begin + first + kChunkKeys};
      scores_ = block.data + first, first_ = first;
      incoming_ = mod_.second->reads_scores ? inputs_ + first : scores_;
      if (is_new && incoming_ != scores_) {
        for_each_vector([from = scores_, to = incoming_](int n, int v) { to[n][v] = from[n][v]; });
      }
      for (const Instruction* next = code + program.keyless; next < end; ++next) execute(*next);
    }
  }

  // Calls `use(key, vector)` for all that is in use of a wide register, or of a narrow one.
  ATTNFUSE_INLINE void for_each_vector(auto use, bool is_wide = true) const {
    const int rows = is_wide ? keys_.size() : 1, vectors = is_wide ? tile_->vectors : kTileVectors;
    for (int n = 0; n < rows; ++n) {
      for (int v = 0; v < vectors; ++v) use(n, v);
    }
  }
  ATTNFUSE_INLINE void for_each_vector_of(auto to, auto use) const {
    for_each_vector(use, to.stride);
  }

  // result = function(operands), for types that are all scalars or all vectors.
  template <class Result, class A>
  void map(const Instruction& i, auto function) const {
    apply(at<Result>(i.result), function, at<A>(i.operands[0]));
  }
  template <class Result, class A, class B>
  void map(const Instruction& i, auto function) const {
    apply(at<Result>(i.result), function, at<A>(i.operands[0]), at<B>(i.operands[1]));
  }
  template <class T>
  void choose(const Instruction& i) const {
    apply(
        at<T>(i.result), [](Int condition, T a, T b) { return condition ? a : b; },
        at<Int>(i.operands[0]), at<T>(i.operands[1]), at<T>(i.operands[2]));
  }

  // The innermost loop has a fixed length, so that the compiler turns it into vector code.
  template <class Result>
  ATTNFUSE_INLINE void apply(Register<Result> to, auto function, auto... from) const {
    constexpr int kEach = kPerRow<Result> / kTileVectors;
    for_each_vector_of(to, [=](int n, int v) ATTNFUSE_INLINED {
      ATTNFUSE_NO_OVERLAP for (int lane = 0; lane < kEach; ++lane) {
        (to.row(n) + v * kEach)[lane] = function((from.row(n) + v * kEach)[lane]...);
      }
    });
  }

  // A narrow result, from each lane's number.
  template <class T>
  void generate(const Instruction& instruction, auto function) const {
    T* const to = at<T>(instruction.result).data;
    for (int lane = 0; lane < kTileWidth; ++lane) to[lane] = function(lane);
  }

  template <class T>
  void spread(const Instruction& instruction) const {
    const Register<T> to = at<T>(instruction.result), from = at<T>(instruction.operands[0]);
    for_each_vector([=](int n, int v) {
      const T value = from.data[n];
      for (int lane = 0; lane < kLanes; ++lane) (to.row(n) + v * kLanes)[lane] = value;
    });
  }

  // An offset outside the source reads 0. Only a bad index leads there, and `check` judges that.
  template <class T>
  static T element_of(const Source& source, uint64_t offset) {
    return offset < uint64_t(source.extent) ? load<T>(source.data + offset * sizeof(T)) : 0;
  }

  void load_ints(const Instruction& i) const {
    const Source source = mod_.sources[i.literal];
    const auto as = [&]<class T>(T) {
      map<Int, Int>(i, [source](Int offset) { return element_of<T>(source, offset); });
    };
    switch (source.dtype) {
      case DType::kBool:
        return map<Int, Int>(i, [source](Int n) { return element_of<uint8_t>(source, n) != 0; });
      case DType::kUInt8:
        return as(uint8_t{});
      case DType::kInt8:
        return as(int8_t{});
      case DType::kInt16:
        return as(int16_t{});
      case DType::kInt32:
        return as(int32_t{});
      default:
        return as(int64_t{});
    }
  }

  void load_floats(const Instruction& instruction) const {
    const Source source = mod_.sources[instruction.literal];
    const Register<Int> offsets = at<Int>(instruction.operands[0]);
    const Register<Floats> to = at<Floats>(instruction.result);
    const auto each = [&](auto gather) {
      for_each_vector_of(to,
                         [=](int n, int v) { to.row(n)[v] = gather(offsets.row(n) + v * kLanes); });
    };
    if (source.dtype == DType::kFloat32) {
      each([=](const Int* x) {
        return gather<float, Floats>(source, x, [](Floats y) { return y; });
      });
    } else if (source.dtype == DType::kFloat16) {
      each([=](const Int* x) { return gather<uint16_t, Halves>(source, x, from_float16); });
    } else {
      each([=](const Int* x) { return gather<uint16_t, Halves>(source, x, from_bfloat16); });
    }
  }

  // Adjacent queries mostly read adjacent floats, as of a table of relative positions.
  template <class T, class Vector>
  ATTNFUSE_INLINE static Floats gather(const Source& source, const Int* offsets, auto to_floats) {
    const Int first = min(offsets[0], offsets[kLanes - 1]);
    const WordPairs low = load<WordPairs>(offsets) - first,
                    high = load<WordPairs>(offsets + kLanes / 2) - first;
    if (first >= 0 && first <= source.extent - kLanes && !any((Ints)((low | high) / kLanes))) {
      const Ints picks = (Ints)shuffle<LowWords>((Floats)low, (Floats)high);
      return permute(to_floats(load<Vector>(source.data + first * sizeof(T))), picks);
    }
    Vector values = {};
    ATTNFUSE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = element_of<T>(source, offsets[lane]);
    }
    return to_floats(values);
  }
  struct LowWords {
    static constexpr int lane(int n) { return 2 * n; }
  };

  void execute(const Instruction& i) {
    const auto of_lane = [&](const IntStrip& x) {
      generate<Int>(i, [&](int lane) { return QueryTile::at(x, min(lane, tile_->count - 1)); });
    };
    const auto vectors = [&](auto function) { map<Floats, Floats>(i, function); };
    // Where the last bit may pick a bucket or a branch, the result is rounded from a double.
    const bool is_exact = i.literal;
    const auto exactly = [&](double (*function)(double)) { map<float, float>(i, function); };
    // These are rare enough to be left to the C library, a lane at a time.
    const auto scalars = [&](float (*quick)(float), double (*exact)(double)) {
      is_exact ? exactly(exact) : map<float, float>(i, quick);
    };
    const auto logarithm = [&](float factor, double (*exact)(double)) {
      is_exact ? exactly(exact) : vectors([factor](Floats x) { return log_of_any(x) * factor; });
    };
    const auto floats = [&](auto function) { map<Floats, Floats, Floats>(i, function); };
    const auto ints = [&](auto function) { map<Int, Int, Int>(i, function); };
    const Register<Floats> first = at<Floats>(i.operands[0]);
    using Wrapping = uint64_t;

    // clang-format off
    switch (i.operation) {
      using enum Operation;
      case score: return;  // Its register is `kScores`.
      case batch: return generate<Int>(i, [&](int) { return tile_->batch; });
      case head: return of_lane(tile_->head);
      case query: return of_lane(tile_->position);
      case key:
        return generate<Int>(i, [keys = keys_](int n) { return min(keys.begin + n, keys.end - 1); });
      case real: return generate<float>(i, [x = attnfuse::load<double>(&i.literal)](int) { return x; });
      case whole: return generate<Int>(i, [x = i.literal](int) { return x; });
      case load: return load_floats(i);
      case int_load: return load_ints(i);
      case size: return generate<Int>(i, [x = axis_of(i).size](int) { return x; });
      case select:
        if (axis_of(i).stride == 1) return ints([](Wrapping start, Wrapping n) { return start + n; });
        return ints([stride = axis_of(i).stride](Wrapping start, Wrapping n) { return start + n * stride; });
      case spread: return this->spread<float>(i);
      case int_spread: return this->spread<Int>(i);

      case torch_math: return call_torch_math(i);
      case abs: return vectors([](Floats x) { return attnfuse::abs(x); });
      case exp: return is_exact ? exactly(::exp) : vectors([](Floats x) { return exp_of_any(x); });
      case log: return logarithm(1, ::log);
      case log2: return logarithm(kLog2E, ::log2);
      case log10: return logarithm(0.434294482f, ::log10);
      case sigmoid:  // torch rounds each of its three steps.
        if (is_exact) return map<float, float>(i, [](float x) { return 1 / (1 + float(::exp(double(-x)))); });
        return vectors([](Floats x) { return attnfuse::sigmoid(x); });
      case tanh:
        if (is_exact) return exactly(::tanh);
        return vectors([cap = SoftCap(1)](Floats x) { return any(cap.is_far(x)) ? cap(x) : cap.near(x); });
      case sqrt: return map<float, float>(i, [](float x) { return __builtin_sqrtf(x); });
      case floor: return map<float, float>(i, [](float x) { return __builtin_floorf(x); });
      case round: return map<float, float>(i, [](float x) { return __builtin_rintf(x); });
      case to_float16: return vectors([](Floats x) { return from_float16(attnfuse::to_float16(x)); });
      case to_bfloat16: return vectors([](Floats x) { return from_bfloat16(attnfuse::to_bfloat16(x)); });
      case expm1: return scalars(::expm1f, ::expm1);
      case log1p: return scalars(::log1pf, ::log1p);
      case sin: return scalars(::sinf, ::sin);
      case cos: return scalars(::cosf, ::cos);
      case tan: return scalars(::tanf, ::tan);
      case atan: return scalars(::atanf, ::atan);
      case sinh: return scalars(::sinhf, ::sinh);
      case cosh: return scalars(::coshf, ::cosh);
      case erf: return scalars(::erff, ::erf);
      case pow:
        if (is_exact) return map<float, float, float>(i, [](double a, double b) { return __builtin_pow(a, b); });
        return map<float, float, float>(i, [](float a, float b) { return __builtin_powf(a, b); });
      case fmod: return floats([](Floats a, Floats b) { return truncated_remainder(a, b); });
      case fma:
        return apply(at<float>(i.result), [](float a, float b, float c) { return __builtin_fmaf(a, b, c); },
                     at<float>(i.operands[0]), at<float>(i.operands[1]), at<float>(i.operands[2]));
      case add: return floats([](Floats a, Floats b) { return a + b; });
      case sub: return floats([](Floats a, Floats b) { return a - b; });
      case mul: return floats([](Floats a, Floats b) { return a * b; });
      case div: return floats([](Floats a, Floats b) { return a / b; });
      case less: return map<Int, float, float>(i, [](float a, float b) { return a < b; });
      case less_equal: return map<Int, float, float>(i, [](float a, float b) { return a <= b; });
      case equal: return map<Int, float, float>(i, [](float a, float b) { return a == b; });
      case where: return choose<float>(i);

      case int_abs: return map<Int, Int>(i, [](Int a) { return a < 0 ? -Wrapping(a) : a; });
      case int_add: return ints([](Wrapping a, Wrapping b) { return a + b; });
      case int_sub: return ints([](Wrapping a, Wrapping b) { return a - b; });
      case int_mul: return ints([](Wrapping a, Wrapping b) { return a * b; });
      case int_floor_div: return ints([this](Int a, Int b) { return floor_divide(a, b); });
      case int_and: return ints([](Int a, Int b) { return a & b; });
      case int_or: return ints([](Int a, Int b) { return a | b; });
      case int_xor: return ints([](Int a, Int b) { return a ^ b; });
      case int_less: return ints([](Int a, Int b) { return a < b; });
      case int_less_equal: return ints([](Int a, Int b) { return a <= b; });
      case int_equal: return ints([](Int a, Int b) { return a == b; });
      case int_where: return choose<Int>(i);
      case to_float: return map<float, Int>(i, [](Int a) { return a; });
      case to_int:  // Out of range, this gives what torch does on x86.
        return map<Int, float>(i, [](float x) { return __builtin_fabsf(x) < 0x1p63f ? Int(x) : INT64_MIN; });
      case index: return wrap_indices(i);

      case result:
        if (i.operands[0] == kResult) return;
        return for_each_vector([first, to = scores_](int n, int v) { to[n][v] = first.row(n)[v]; });
      case slope:
        return for_each_vector([first, to = slopes_ + first_](int n, int v) { to[n][v] *= first.row(n)[v]; });
      case scatter: return this->scatter(i.literal, at<Int>(i.operands[0]), at<float>(i.operands[1]));
      case bad_index: return report(i, Fault::kIndex);
      case bad_divisor: return report(i, Fault::kDivisor);
    }
    // clang-format on
  }

  Source::Axis axis_of(const Instruction& i) const {
    return mod_.sources[i.literal].axes[i.detail];
  }

  // attnfuse_cpu/torch_math.py describes the routine.
  void call_torch_math(const Instruction& i) const {
    const auto routine = reinterpret_cast<void (*)(int, const float*, float*, int64_t)>(i.literal);
    const Register<float> to = at<float>(i.result), from = at<float>(i.operands[0]);
    if (!to.stride || tile_->vectors == kTileVectors) {
      return routine((to.stride ? keys_.size() : 1) * kTileWidth, from.data, to.data, i.detail);
    }
    for (int n = 0; n < keys_.size(); ++n)
      routine(tile_->vectors * kLanes, from.row(n), to.row(n), i.detail);
  }

  Int floor_divide(Int a, Int b) {
    saw_bad_operand_ |= b == 0;
    if (b == 0 || b == -1) return b ? -uint64_t(a) : a;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }

  // An index out of bounds may belong to a hidden score, so this only flags it for `check`.
  void wrap_indices(const Instruction& instruction) {
    const Register<Int> to = at<Int>(instruction.result), from = at<Int>(instruction.operands[0]),
                        sizes = at<Int>(instruction.operands[1]);
    WordPairs outside = {};
    for_each_vector_of(to, [&](int n, int v) {
      for (int lane = v * kLanes; lane < (v + 1) * kLanes; lane += kLanes / 2) {
        const WordPairs position = load<WordPairs>(from.row(n) + lane),
                        size = load<WordPairs>(sizes.row(n) + lane);
        const WordPairs wrapped = position + (size & -(position >> 63));
        outside |= wrapped | (size - 1 - wrapped);  // One of them is then negative.
        store(to.row(n) + lane, wrapped);
      }
    });
    saw_bad_operand_ |= any((Ints)(outside >> 63));
  }

  void report(const Instruction& instruction, Fault::Kind kind) const {
    for (int n = 0; n < keys_.size(); ++n) {
      for (int lane = 0; lane < tile_->count; ++lane) {
        const auto operand = [&](int which) {
          return at<Int>(instruction.operands[which]).row(n)[lane];
        };
        if (!operand(0) || floats(scores_ + n)[lane] == -kInfinity) continue;
        Fault::Kind none = Fault::kNone;
        if (__atomic_compare_exchange(&mod_.fault->kind, &none, &kind, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED) &&
            kind == Fault::kIndex) {
          mod_.fault->index = operand(1), mod_.fault->size = operand(2);
        }
        return;
      }
    }
  }

  // The slope of a hidden score may be NaN, so a gradient of 0 adds nothing.
  void scatter(int64_t source, Register<Int> places, Register<float> slopes) const {
    const int64_t count = mod_.sources[source].count;
    const auto add = [count, sums = sums_[source] + copy_ * count](uint64_t place, double part) {
      if (place < uint64_t(count)) sums[place] += part;
    };
    const auto parts = [&](int n, int v) {
      const Floats x = scores_[n][v];
      return x == 0 ? 0 : x * load<Floats>(slopes.row(n) + v * kLanes);
    };
    const auto add_lanes = [&](const Int* row, int v, auto values) {
      const int lanes = min(kLanes, tile_->count - v * kLanes);
      for (int lane = 0; lane < lanes; ++lane) add(row[v * kLanes + lane], values[lane]);
    };
    const int keys = keys_.size(), vectors = tile_->vectors;
    if (!places.stride) {  // Each query has one element for all keys.
      for (int v = 0; v < vectors; ++v) {
        Doubles totals = {};
        for (int n = 0; n < keys; ++n) totals += __builtin_convertvector(parts(n, v), Doubles);
        add_lanes(places.data, v, totals);
      }
      return;
    }
    // Adds to one address wait for each other, so queries that share an element are summed first.
    for (int first = 0; first < keys; first += kLanes) {
      const int end = min(keys, first + kLanes);
      Floats shared[kLanes] = {};
      for (int n = first; n < end; ++n) {
        if (!is_uniform(places.row(n))) {
          for (int v = 0; v < vectors; ++v) add_lanes(places.row(n), v, parts(n, v));
          continue;
        }
        for (int v = 0; v < vectors; ++v) {
          shared[n - first] += lane_numbers() + v * kLanes < tile_->count ? parts(n, v) : 0;
        }
      }
      const Floats totals = sum_each(shared);
      for (int n = first; n < end; ++n) add(places.row(n)[0], totals[n - first]);
    }
  }

  // Whether a row of a wide register has the same value for every query.
  bool is_uniform(const Int* row) const {
    WordPairs differences = {};
    for (int lane = 0; lane < tile_->vectors * kLanes; lane += kLanes / 2) {
      differences |= load<WordPairs>(row + lane) ^ uint64_t(row[0]);
    }
    return !any((Ints)differences);
  }

  const ScoreMod& mod_;
  Row *const narrow_, *const wide_;
  Strip* const inputs_;  // [key]: the block's scores as they came, if the second program needs them
  Strip* slopes_ = nullptr;
  double* const* sums_ = nullptr;  // `Gradients::source_sums`
  int64_t copy_ = 0;
  bool saw_bad_operand_ =
      false;  // whether any index or divisor was bad, if only for a hidden score

  // The chunk at hand.
  const QueryTile* tile_ = nullptr;
  KeyRange keys_ = {};
  int64_t first_ = 0;  // of its keys, within the block
  Strip *scores_ = nullptr, *incoming_ = nullptr;
};

}  // namespace
}  // namespace attnfuse
