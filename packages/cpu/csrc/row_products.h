// Attention's matrix products for decoding, where a KV head has too few queries to fill the lanes.
//
// Here the lanes hold head dims. Keys and values are read once, in place, so memory sets the pace.
// A block is read as four streams at once, which keeps more requests in flight than one would.
#pragma once

#include "keys.h"
#include "memory.h"
#include "prefetch.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

class RowProducts {
 public:
  static constexpr int kVectors = 1;  // of each strip that hold queries

  static bool suits(const Call& call) {
    return call.max_q_len * call.q_heads <= kLanes * call.kv_heads;
  }

  RowProducts(const Call& call, int64_t /*tiles*/, Arena& arena)
      : call_(call),
        q_pitch_(round_up(call.head_dim, kLanes)),
        out_pitch_(round_up(call.v_head_dim, kLanes)),
        q_(arena.take<float>(kLanes * q_pitch_)),
        out_(arena.take<float>(kLanes * out_pitch_)),
        block_out_(arena.take<float>(kLanes * out_pitch_)),
        transposed_(arena.take<Strip>(out_pitch_)),
        k_(call, call.k, call.head_dim, arena),
        v_(call, call.v, call.v_head_dim, arena) {}

  void start(int64_t, const QueryTile& tile, float* staging) {
    queries_ = tile.count;
    for (int lane = 0; lane < round_up(queries_, kGroup); ++lane) {
      const char* row = tile.row(call_.q, lane, call_.sequences[tile.batch].q_start);
      read_row(call_.q, row, call_.head_dim, staging);
      for (int64_t dim = 0; dim < q_pitch_; ++dim)
        q_[lane * q_pitch_ + k_.place_of(dim)] = staging[dim];
    }
    __builtin_memset(out_, 0, queries_ * out_pitch_ * sizeof(float));
  }

  void load_block(int64_t batch, int64_t kv_head, KeyRange block, KeyRange next) {
    slots_ = round_up(block.size(), kAhead);
    k_.locate({call_, call_.k, batch, kv_head}, block, slots_);
    v_.locate({call_, call_.v, batch, kv_head}, block, slots_);

    fetched_ = kAhead;
    for (const char*& row : next_) row = k_.rows[0];
    const int64_t stream_keys = round_up(max<int64_t>(next.size(), 0), kAhead) / kStreams;
    for (int stream = 0; stream < kStreams && k_.prefetched; ++stream) {
      const int64_t first = next.begin + stream * stream_keys;
      HeadRows{call_, call_.k, batch, kv_head}.for_each(
          next & KeyRange{first, first + kAhead / kStreams},
          [&](int64_t n, const char* row) { next_[n * kStreams + stream] = row; });
    }
  }

  // With one tile to a task, the keys are always the whole block.
  void multiply_keys(int64_t, KeyRange, Strip* scores, Prefetcher&) {
    for_each_group(
        k_, [&]<class Type, int kQueries>(int first) { dot<Type, kQueries>(first, scores); });
  }

  void multiply_values(int64_t, KeyRange keys, Strip* weights, const Strip& decay, Prefetcher&) {
    for (int64_t key = keys.size(); key < slots_; ++key) weights[key][0] = Floats{};
    __builtin_memset(block_out_, 0, round_up(queries_, kGroup) * out_pitch_ * sizeof(float));
    for_each_group(
        v_, [&]<class Type, int kQueries>(int first) { weigh<Type, kQueries>(first, weights); });
    for (int query = 0; query < queries_; ++query) {
      for (int64_t n = query * out_pitch_; n < (query + 1) * out_pitch_; n += kLanes) {
        store(out_ + n,
              fma(load<Floats>(out_ + n), splat(decay[0][query]), load<Floats>(block_out_ + n)));
      }
    }
  }

  // [dim], not yet normalised.
  Strip* sums(int64_t) {
    __builtin_memset(transposed_, 0, out_pitch_ * sizeof(Strip));
    for (int lane = 0; lane < queries_; ++lane) {
      for (int64_t dim = 0; dim < out_pitch_; ++dim) {
        floats(transposed_ + dim)[lane] = out_[lane * out_pitch_ + v_.place_of(dim)];
      }
    }
    return transposed_;
  }

 private:
  static constexpr int kGroup = 4;  // queries that share each vector of keys or values loaded
  static constexpr int kStreams = 4;
  static constexpr int kAhead = 16;  // how many keys ahead rows are asked for
  static_assert(kBlockKeys % kAhead == 0 && kAhead % kLanes == 0 && kAhead % kStreams == 0);

  // A block of keys or values, as pointers to rows of whole vectors.
  struct Block {
    Block(const Call& call, const View& view, int64_t dims, Arena& arena)
        : dims(dims),
          bytes(dims * view.strides[3]),
          in_place(dims % (view.dtype == DType::kBFloat16 ? 2 * kLanes : kLanes) == 0 &&
                   view.strides[3] == (view.dtype == DType::kFloat32 ? 4 : 2)),
          dtype(in_place ? view.dtype : DType::kFloat32),
          prefetched(in_place &&
                     (view.strides[3] == 2 || view.strides[2] != bytes || call.page_table.data)),
          rows(arena.take<const char*>(kBlockKeys)),
          copy(arena.take<float>(in_place ? 0 : kBlockKeys * padded_pitch(dims))) {}

    // Slots past the last key repeat the first, and get no weight.
    void locate(const HeadRows& head, KeyRange keys, int64_t slots) {
      if (in_place) {
        head.for_each(keys, [rows = rows](int64_t n, const char* row) { rows[n] = row; });
      } else {
        const int64_t pitch = padded_pitch(dims);
        head.read(keys, dims, copy, pitch);
        for (int64_t n = 0; n < keys.size(); ++n)
          rows[n] = reinterpret_cast<char*>(copy + n * pitch);
      }
      for (int64_t n = keys.size(); n < slots; ++n) rows[n] = rows[0];
    }

    int64_t place_of(uint64_t dim) const {
      const int64_t within = dim % (2 * kLanes);
      return dtype == DType::kBFloat16 ? dim - within + within % 2 * kLanes + within / 2 : dim;
    }

    const int64_t dims, bytes;
    const bool in_place;
    const DType dtype;
    // The hardware can't foresee scattered rows, and 16-bit streams end before it has caught up.
    const bool prefetched;
    const char** const rows;
    float* const copy;
  };

  // The key that is read nth: the streams take turns.
  int64_t key_at(uint64_t n) const { return n % kStreams * (slots_ / kStreams) + n / kStreams; }

  // Asks for the rows up to `kAhead` past this one, counting keys, then values, then the next keys.
  ATTNFUSE_INLINE void fetch_past(int64_t position) {
    for (int64_t n = fetched_; n < position + kAhead; ++n) {
      const bool is_value = n >= slots_ && n < 2 * slots_;
      const Block& block = is_value ? v_ : k_;
      if (!block.prefetched) continue;
      prefetch(n < 2 * slots_ ? block.rows[key_at(n - is_value * slots_)] : next_[n - 2 * slots_],
               block.bytes);
    }
    fetched_ = max(fetched_, position + kAhead);
  }

  template <class Kernel>
  void for_each_group(const Block& block, Kernel run) const {
    const auto with_type = [&]<class Type>() {
      for (int first = 0; first < queries_; first += kGroup) {
        if (queries_ - first == 1) return run.template operator()<Type, 1>(first);
        if (queries_ - first == 2) return run.template operator()<Type, 2>(first);
        run.template operator()<Type, kGroup>(first);
      }
    };
    if (block.dtype == DType::kBFloat16) return with_type.template operator()<BFloat16>();
    if (block.dtype == DType::kFloat16) return with_type.template operator()<Float16>();
    with_type.template operator()<Float32>();
  }

  // How many vectors one load gives.
  template <class Type>
  static constexpr int kPerLoad = __is_same(Type, BFloat16) ? 2 : 1;

  // The vth vector of a row. A load of bfloat16 is split into its even and its odd dims, which
  // takes one instruction each; `Block::place_of` says where a dim then lies.
  template <class Type>
  static ATTNFUSE_INLINE Floats vector_at(const char* row, int64_t dim, int v) {
    using Stored = typename Type::Stored;
    const char* first = row + dim * int64_t{sizeof(Stored) / kLanes};
    if constexpr (kPerLoad<Type> == 1)
      return Type::decode(load<Stored>(first + v * sizeof(Stored)));
    const Words pairs = load<Words>(first + v / 2 * sizeof(Words));
    return (Floats)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void dot(int first, Strip* scores) {
    constexpr int kKeys = kLanes / kQueries;  // so that one `sum_each` finishes them all
    const float* q = q_ + first * q_pitch_;
    for (int64_t slot = 0; slot < slots_; slot += kKeys) {
      fetch_past(slot + kKeys);
      const char* rows[kKeys];
      ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) rows[n] = k_.rows[key_at(slot + n)];
      Floats sums[kLanes] = {};
      for (int64_t dim = 0; dim < q_pitch_; dim += kPerLoad<Type> * kLanes) {
        ATTNFUSE_UNROLL for (int v = 0; v < kPerLoad<Type>; ++v) {
          ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
            const Floats query = in_register(load<Floats>(q + r * q_pitch_ + dim + v * kLanes));
            ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) {
              Floats& sum = sums[n * kQueries + r];
              sum = fma(vector_at<Type>(rows[n], dim, v), query, sum);
            }
          }
        }
      }
      const Floats dots = sum_each(sums) * call_.scale;
      ATTNFUSE_UNROLL for (int n = 0; n < kKeys; ++n) {
        __builtin_memcpy(floats(scores + key_at(slot + n)) + first,
                         reinterpret_cast<const float*>(&dots) + n * kQueries,
                         kQueries * sizeof(float));
      }
    }
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void weigh(int first, Strip* weights) {
    // Unless rows are prefetched, each stream must be read in order: one row of it at a time.
    constexpr int kRun = __is_same(Type, Float32) ? kStreams : kAhead;
    constexpr int kWidth = kQueries == kGroup ? kTileVectors : 4;
    const int64_t rows_per_pass = ceil_div(kRun * kWidth * kLanes, max<int64_t>(out_pitch_, 1));
    for (int64_t slot = 0; slot < slots_; slot += kRun) {
      Run<kRun, kQueries> run;
      ATTNFUSE_UNROLL for (int n = 0; n < kRun; ++n) {
        run.rows[n] = v_.rows[key_at(slot + n)];
        __builtin_memcpy(run.weights[n], floats(weights + key_at(slot + n)) + first,
                         sizeof run.weights[n]);
      }
      float* out = block_out_ + first * out_pitch_;
      int64_t dim = 0, passed = 0;
      for (; dim + kWidth * kLanes <= out_pitch_; dim += kWidth * kLanes) {
        fetch_past(slots_ + slot + min<int64_t>(passed += rows_per_pass, kRun));
        add_run<Type, kWidth>(run, dim, out);
      }
      fetch_past(slots_ + slot + kRun);
      for (; dim < out_pitch_; dim += kPerLoad<Type> * kLanes) {
        add_run<Type, kPerLoad<Type>>(run, dim, out);
      }
    }
  }

  // Keys that are taken through all the dims together.
  template <int kRun, int kQueries>
  struct Run {
    const char* rows[kRun];
    float weights[kRun][kQueries];
  };

  template <class Type, int kWidth, int kRun, int kQueries>
  ATTNFUSE_INLINE void add_run(const Run<kRun, kQueries>& run, int64_t dim, float* out) const {
    const int64_t pitch = out_pitch_;
    const auto each_sum = [&](auto use) __attribute__((always_inline)) {
      ATTNFUSE_UNROLL for (int n = 0; n < kQueries * kWidth; ++n) use(n / kWidth, n % kWidth);
    };
    Floats sums[kQueries][kWidth];
    each_sum([&](int r, int v) { sums[r][v] = load<Floats>(out + r * pitch + dim + v * kLanes); });
    _Pragma("GCC unroll 1") for (int n = 0; n < kRun; ++n) {
      each_sum([&](int r, int v) {
        sums[r][v] =
            fma(splat(run.weights[n][r]), vector_at<Type>(run.rows[n], dim, v), sums[r][v]);
      });
    }
    each_sum([&](int r, int v) { store(out + r * pitch + dim + v * kLanes, sums[r][v]); });
  }

  const Call& call_;
  const int64_t q_pitch_, out_pitch_;
  float *const q_, *const out_, *const block_out_;  // [query][dim]
  Strip* const transposed_;
  Block k_, v_;
  const char* next_[kAhead];  // the keys that the next block reads first
  int64_t fetched_ = 0;
  int queries_ = 0;
  int64_t slots_ = 0;  // the block's keys, rounded up to whole runs
};

}  // namespace
}  // namespace attnfuse
