// Attention's matrix products for decoding, where a KV head has too few queries to fill the lanes.
//
// Here the lanes hold head dims. Keys and values are read once, in place, so memory sets the pace.
// Blocks are long, and each is read as `kStreams` parts side by side.
#pragma once

#include "keys.h"
#include "memory.h"
#include "prefetch.h"
#include "query_tile.h"

namespace attnfuse {
namespace {

class RowProducts {
 public:
  static constexpr int kVectors = 1;                 // of each strip that hold queries
  static constexpr int64_t kKeys = 16 * kBlockKeys;  // at a time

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

  void start(int64_t, const QueryTile& tile, float* /*staging*/) {
    queries_ = tile.count;
    for (int lane = 0; lane < round_up(queries_, kGroup); ++lane) {
      const char* row = tile.row(call_.q, lane, call_.sequences[tile.batch].q_start);
      read_row(call_.q, row, call_.head_dim, q_ + lane * q_pitch_);
      if (k_.dtype == DType::kBFloat16) reorder<EvensThenOdds>(q_ + lane * q_pitch_, q_pitch_);
    }
    __builtin_memset(out_, 0, queries_ * out_pitch_ * sizeof(float));
  }

  void load_block(int64_t batch, int64_t kv_head, KeyRange block, KeyRange /*next*/) {
    slots_ = round_up(block.size(), kSlotStep);
    k_.locate({call_, call_.k, batch, kv_head}, block, slots_);
    v_.locate({call_, call_.v, batch, kv_head}, block, slots_);
  }

  // With one tile to a task, the keys are always the whole block.
  void multiply_keys(int64_t, KeyRange, Strip* scores, Prefetcher&) {
    for (KeyRange slots = first_slots(); !slots.empty(); slots = slots_after(slots)) {
      for_each_group(k_, [&]<class Type, int kQueries>(int first) {
        dot<Type, kQueries>(slots, first, scores);
      });
    }
  }

  void multiply_values(int64_t, KeyRange keys, Strip* weights, const Strip& decay, Prefetcher&) {
    for (int64_t key = keys.size(); key < slots_; ++key) weights[key][0] = Floats{};
    for (KeyRange slots = first_slots(); !slots.empty(); slots = slots_after(slots)) {
      __builtin_memset(block_out_, 0, round_up(queries_, kGroup) * out_pitch_ * sizeof(float));
      for_each_group(v_, [&]<class Type, int kQueries>(int first) {
        weigh<Type, kQueries>(slots, first, weights);
      });
      for (int query = 0; query < queries_; ++query) {
        const Floats factor = splat(slots.begin == 0 ? decay[0][query] : 1);
        for (int64_t n = query * out_pitch_; n < (query + 1) * out_pitch_; n += kLanes) {
          store(out_ + n, fma(load<Floats>(out_ + n), factor, load<Floats>(block_out_ + n)));
        }
      }
    }
  }

  // [dim], not yet normalised. Only once a task.
  Strip* sums(int64_t) {
    if (v_.dtype == DType::kBFloat16) reorder<Interleaved>(out_, queries_ * out_pitch_);
    for (int64_t dim = 0; dim < out_pitch_; dim += kLanes) {
      Floats square[kLanes] = {};
      for (int n = 0; n < queries_; ++n) square[n] = load<Floats>(out_ + n * out_pitch_ + dim);
      transpose(square);
      ATTNFUSE_UNROLL for (int n = 0; n < kLanes; ++n) {
        ATTNFUSE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          transposed_[dim + n][v] = v == 0 ? square[n] : Floats{};
        }
      }
    }
    return transposed_;
  }

 private:
  static constexpr int kGroup = 4;  // queries that share each vector of keys or values loaded
  static constexpr int kSlotStep = 16;
  static constexpr int64_t kAheadBytes = 512;
  static_assert(kBlockKeys % kSlotStep == 0 && kSlotStep % kLanes == 0 &&
                kSlotStep % (2 * kStreams) == 0);

  // A block of keys or values, as pointers to rows of whole vectors.
  struct Block {
    Block(const Call& call, const View& view, int64_t dims, Arena& arena)
        : dims(dims),
          in_place(dims % (view.dtype == DType::kBFloat16 ? 2 * kLanes : kLanes) == 0 &&
                   view.strides[3] == (view.dtype == DType::kFloat32 ? 4 : 2)),
          dtype(in_place ? view.dtype : DType::kFloat32),
          ahead(ceil_div(kAheadBytes, max<int64_t>(dims * view.strides[3], kCacheLine))),
          rows(arena.take<const char*>(kKeys + ahead)),
          copy(arena.take<float>(in_place ? 0 : kKeys * padded_pitch(dims))) {}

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
      for (int64_t n = keys.size(); n < slots + ahead; ++n) rows[n] = rows[0];
    }

    const int64_t dims;
    const bool in_place;
    const DType dtype;
    const int64_t ahead;  // how many rows further on each stream is prefetched
    const char** const rows;
    float* const copy;
  };

  // Half of a pair of vectors, in the order that `vector_at` gives bfloat16 in, and back again.
  template <int kHalf>
  struct EvensThenOdds {
    static constexpr int lane(int n) { return 2 * n + kHalf; }
  };
  template <int kHalf>
  struct Interleaved {
    static constexpr int lane(int n) { return (kHalf * kLanes + n) / 2 + n % 2 * kLanes; }
  };

  template <template <int> class Order>
  static void reorder(float* values, int64_t count) {
    for (float* pair = values; pair < values + count; pair += 2 * kLanes) {
      const Floats a = load<Floats>(pair), b = load<Floats>(pair + kLanes);
      store(pair, shuffle<Order<0>>(a, b));
      store(pair + kLanes, shuffle<Order<1>>(a, b));
    }
  }

  // Slots go a short run at a time: it stays in cache for each group, and its sum stays accurate.
  KeyRange first_slots() const { return KeyRange{0, slots_}.block_at(0); }
  KeyRange slots_after(KeyRange run) const { return KeyRange{run.end, slots_}.block_at(run.end); }

  // The key that is read nth: the streams take turns.
  int64_t key_at(uint64_t n) const { return n % kStreams * (slots_ / kStreams) + n / kStreams; }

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

  template <class Type>
  static constexpr int64_t kSize = sizeof(typename Type::Stored) / kLanes;

  // How many vectors one load gives.
  template <class Type>
  static constexpr int kPerLoad = __is_same(Type, BFloat16) ? 2 : 1;

  // The vth vector of a row. A load of bfloat16 is split into its even and its odd dims, which
  // takes one instruction each.
  template <class Type>
  static ATTNFUSE_INLINE Floats vector_at(const char* row, int64_t dim, int v) {
    using Stored = typename Type::Stored;
    const char* first = row + dim * kSize<Type>;
    if constexpr (kPerLoad<Type> == 1)
      return Type::decode(load<Stored>(first + v * sizeof(Stored)));
    const Words pairs = load<Words>(first + v / 2 * sizeof(Words));
    return (Floats)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void dot(KeyRange slots, int first, Strip* scores) {
    constexpr int kRows = kLanes / kQueries;  // so that one `sum_each` finishes them all
    const float* q = q_ + first * q_pitch_;
    for (int64_t slot = slots.begin; slot < slots.end; slot += kRows) {
      const char *rows[kRows], *later[kRows];
      ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
        rows[n] = k_.rows[key_at(slot + n)], later[n] = k_.rows[key_at(slot + n) + k_.ahead];
      }
      Floats sums[kLanes] = {};
      for (int64_t dim = 0; dim < q_pitch_; dim += kPerLoad<Type> * kLanes) {
        if (dim * kSize<Type> % kCacheLine == 0) {
          ATTNFUSE_UNROLL for (const char* row : later) __builtin_prefetch(row + dim * kSize<Type>);
        }
        ATTNFUSE_UNROLL for (int v = 0; v < kPerLoad<Type>; ++v) {
          ATTNFUSE_UNROLL for (int r = 0; r < kQueries; ++r) {
            const Floats query = in_register(load<Floats>(q + r * q_pitch_ + dim + v * kLanes));
            ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
              Floats& sum = sums[n * kQueries + r];
              sum = fma(vector_at<Type>(rows[n], dim, v), query, sum);
            }
          }
        }
      }
      const Floats dots = sum_each(sums) * call_.scale;
      ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
        __builtin_memcpy(floats(scores + key_at(slot + n)) + first,
                         reinterpret_cast<const float*>(&dots) + n * kQueries,
                         kQueries * sizeof(float));
      }
    }
  }

  template <class Type, int kQueries>
  __attribute__((noinline)) void weigh(KeyRange slots, int first, Strip* weights) {
    constexpr int kWidth = kQueries == kGroup ? kTileVectors : 4;
    // For a whole group on 16-bit values, arithmetic sets the pace: reload the sums half as often.
    constexpr int kRunKeys = (kQueries == kGroup && kSize<Type> == 2 ? 2 : 1) * kStreams;
    for (int64_t slot = slots.begin; slot < slots.end; slot += kRunKeys) {
      Run<kRunKeys, kQueries> run;
      ATTNFUSE_UNROLL for (int n = 0; n < kRunKeys; ++n) {
        run.rows[n] = v_.rows[key_at(slot + n)];
        run.later[n] = v_.rows[key_at(slot + n) + v_.ahead];
        __builtin_memcpy(run.weights[n], floats(weights + key_at(slot + n)) + first,
                         sizeof run.weights[n]);
      }
      float* out = block_out_ + first * out_pitch_;
      int64_t dim = 0;
      for (; dim + kWidth * kLanes <= out_pitch_; dim += kWidth * kLanes) {
        add_run<Type, kWidth>(run, dim, out);
      }
      for (; dim < out_pitch_; dim += kPerLoad<Type> * kLanes) {
        add_run<Type, kPerLoad<Type>>(run, dim, out);
      }
    }
  }

  // A key or two of each stream. They are taken through all the dims together.
  template <int kRunKeys, int kQueries>
  struct Run {
    const char *rows[kRunKeys], *later[kRunKeys];
    float weights[kRunKeys][kQueries];
  };

  template <class Type, int kWidth, int kRunKeys, int kQueries>
  ATTNFUSE_INLINE void add_run(const Run<kRunKeys, kQueries>& run, int64_t dim, float* out) const {
    const int64_t pitch = out_pitch_;
    const auto each_sum = [&](auto use) __attribute__((always_inline)) {
      ATTNFUSE_UNROLL for (int n = 0; n < kQueries * kWidth; ++n) use(n / kWidth, n % kWidth);
    };
    Floats sums[kQueries][kWidth];
    each_sum([&](int r, int v) { sums[r][v] = load<Floats>(out + r * pitch + dim + v * kLanes); });
    _Pragma("GCC unroll 1") for (int n = 0; n < kRunKeys; ++n) {
      ATTNFUSE_UNROLL for (int byte = 0; byte < kWidth * kLanes * kSize<Type>; byte += kCacheLine) {
        __builtin_prefetch(run.later[n] + dim * kSize<Type> + byte);
      }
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
  int queries_ = 0;
  int64_t slots_ = 0;  // the block's keys, rounded up to whole runs
};

}  // namespace
}  // namespace attnfuse
