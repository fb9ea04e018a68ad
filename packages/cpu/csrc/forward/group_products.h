// The arithmetic of decoding: groups of four queries, against rows that have head dims in the
// lanes.
//
// Each short run of rows serves every group while it is in L1, so reading never pauses for long.
#pragma once

#include "../products/gemm.h"
#include "row_stream.h"

namespace attnfuse {
namespace {

// The queries from `first` on. Their scores lie as [slot][width], so that softmax fills its lanes.
struct QueryGroup {
  int first, width;
  float* scores;

  float* at(int64_t slot) const { return scores + slot * width; }
  Strip* strips() const { return reinterpret_cast<Strip*>(scores); }
};

template <class Format>
struct GroupProducts {
  static constexpr bool kInPairs = Format::kDepth == 2;
  static constexpr int64_t kScoresPitch = RowStream::kMaxKeys * kGroup + 2 * kTileWidth;

  int queries;
  int64_t q_pitch, out_pitch;
  float* q;       // [query][word]
  float* scores;  // [group][slot][width]
  float* out;     // [query][dim]

  // Only the last group may be narrow. Packing weights in pairs needs a width of two.
  QueryGroup group_at(int first) const {
    const int left = queries - first;
    return {first, left > 2 ? kGroup : max(left, Format::kDepth), scores_of(first)};
  }
  ATTNFUSE_INLINE void for_each_group(auto use) const {
    for (int first = 0; first < queries; first += kGroup) use(group_at(first));
  }

  // Rows of bfloat16 give their dims out of order. These two put q in that order, and sums back.
  void match_order_of_keys(DType keys, int count) const {
    if (!kInPairs && keys == DType::kBFloat16) reorder<EvensThenOdds>(q, count * q_pitch);
  }
  void restore_order_of_values(DType values, float* sums) const {
    if (kInPairs) return reorder<Unzipped>(sums, queries * out_pitch);
    if (values == DType::kBFloat16) reorder<Interleaved>(sums, queries * out_pitch);
  }

  // scores = scale * q . keys
  void multiply_keys(const RowStream& keys, int64_t slots, float scale) const {
    if constexpr (kInPairs) {
      score_slots<Float32>(keys.at(0), slots, scale);  // A pair loads like one float32.
    } else {
      with_type(keys, [&]<class Type>() { score_slots<Type>(keys.at(0), slots, scale); });
    }
  }

  void pack_weights(QueryGroup group, int64_t slots) const {
    if constexpr (kInPairs) {
      const int half = kPartner * group.width;
      for (float* step = group.scores; step < group.at(slots); step += 2 * half) {
        for (float* at = step; at < step + half; at += kLanes) {
          store(at, Format::pack({load<Floats>(at), load<Floats>(at + half)}));
        }
      }
    }
  }

  // out = the sum over some slots of their packed weights times their values
  void multiply_values(const RowStream& values, KeyRange slots) const {
    __builtin_memset(out, 0, round_up(queries, kGroup) * out_pitch * sizeof(float));
    with_type(values, [&]<class Type>() { weigh_slots<Type>(values.at(0), slots); });
  }

 private:
  static constexpr int kStep = SlotOrder::kStep;
  // In pairs, a slot is multiplied together with the one that is this much later.
  static constexpr int kPartner = kStep / 2;

  template <class Type>
  static constexpr int kSize = sizeof(typename Type::Stored) / kLanes;
  // How many vectors one load gives.
  template <class Type>
  static constexpr int kPerLoad = __is_same(Type, BFloat16) ? 2 : 1;

  float* scores_of(int first) const { return scores + first / kGroup * kScoresPitch; }
  int wide_groups() const { return (queries + 1) / kGroup; }

  // Each gives half of a pair of vectors: into the order of `vector_at`, out of it, and out of the
  // order of `pairs_at`.
  template <int kHalf>
  struct EvensThenOdds {
    static constexpr int lane(int n) { return 2 * n + kHalf; }
  };
  template <int kHalf>
  struct Interleaved {
    static constexpr int lane(int n) { return (kHalf * kLanes + n) / 2 + n % 2 * kLanes; }
  };
  template <int kHalf>
  struct Unzipped {
    static constexpr int lane(int n) {
      return (kHalf * kLanes + n) / 8 * 4 + n % 4 + n / 4 % 2 * kLanes;
    }
  };

  template <template <int> class Pick>
  static void reorder(float* values, int64_t count) {
    for (float* pair = values; pair < values + count; pair += 2 * kLanes) {
      const Floats a = load<Floats>(pair), b = load<Floats>(pair + kLanes);
      store(pair, shuffle<Pick<0>>(a, b));
      store(pair + kLanes, shuffle<Pick<1>>(a, b));
    }
  }

  // The vth vector from `first`. A load of bfloat16 is split into its even and its odd dims, which
  // takes one instruction each.
  template <class Type>
  static ATTNFUSE_INLINE Floats vector_at(const char* first, int v) {
    using Stored = typename Type::Stored;
    if constexpr (kPerLoad<Type> == 1)
      return Type::decode(load<Stored>(first + v * sizeof(Stored)));
    const Words pairs = load<Words>(first + v / 2 * sizeof(Words));
    return (Floats)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  // The same for two rows of bfloat16, with an element of each in every word.
  static ATTNFUSE_INLINE Floats pairs_at(const char* first, const char* second, int v) {
    const Floats a = in_register(load<Floats>(first + v / 2 * sizeof(Floats)));
    const Floats b = in_register(load<Floats>(second + v / 2 * sizeof(Floats)));
    return v % 2 ? zip_halves<1>(a, b) : zip_halves<0>(a, b);
  }

  static ATTNFUSE_INLINE void with_type(const RowStream& rows, auto run) {
    if constexpr (!kInPairs) {
      if (rows.dtype() == DType::kFloat32) return run.template operator()<Float32>();
      if (rows.dtype() == DType::kFloat16) return run.template operator()<Float16>();
      if (rows.dtype() == DType::kInt8) return run.template operator()<Int8>();
      if (rows.dtype() == DType::kFloat8) return run.template operator()<Float8>();
    }
    run.template operator()<BFloat16>();
  }

  // Calls `run<width, whether it prefetches>(first query)` for the narrow group, if there is one.
  ATTNFUSE_INLINE void with_narrow_group(auto run) const {
    const int first = wide_groups() * kGroup;
    const auto with_width = [&]<int kWidth>() ATTNFUSE_INLINED {
      first ? run.template operator()<kWidth, false>(first)
            : run.template operator()<kWidth, true>(0);
    };
    if (first >= queries) return;
    if constexpr (!kInPairs) {
      if (queries - first == 1) return with_width.template operator()<1>();
    }
    with_width.template operator()<2>();
  }

  // Calls `run<lines to prefetch>(group)` for the wide groups. They read the same `kLines` lines,
  // and share the prefetching of as many, since a burst of it would stall the products.
  template <int kLines, int kEach = kLines>
  static ATTNFUSE_INLINE void share_prefetching(int groups, auto run) {
    constexpr int kSharers = kLines / kEach;
    if constexpr (kEach % 2 == 0) {
      if (groups >= 2 * kSharers) return share_prefetching<kLines, kEach / 2>(groups, run);
    }
    _Pragma("GCC unroll 1") for (int group = 0; group < kSharers; ++group) {
      run.template operator()<kEach>(group);
    }
    if constexpr (kSharers > 1 || kEach % 2) {
      for (int group = kSharers; group < groups; ++group) run.template operator()<0>(group);
    }
  }

  template <class Type>
  __attribute__((noinline)) void score_slots(RowCursor keys, int64_t slots, float scale) const {
    const GroupProducts self = *this;  // Stores can't change a copy, so it stays in registers.
    const int groups = wide_groups();
    for (int64_t step = 0; step < slots; step += kStep) {
      for (int64_t slot = step; groups && slot < step + kStep; slot += kLanes / kGroup) {
        share_prefetching<kLanes / kGroup>(groups, [&]<int kFetched>(int group) ATTNFUSE_INLINED {
          self.template dot<Type, kGroup, kFetched>(keys, slot, group * kGroup, scale);
        });
      }
      self.with_narrow_group([&]<int kWidth, bool kPrefetches>(int first) ATTNFUSE_INLINED {
        for (int64_t slot = step; slot < step + kStep; slot += kLanes / kWidth) {
          self.template dot<Type, kWidth, kPrefetches * kLanes / kWidth>(keys, slot, first, scale);
        }
      });
    }
  }

  // One vector of scores, from as many rows as one `sum_each` finishes. It prefetches its group's
  // `kFetched` of as many later rows.
  template <class Type, int kWidth, int kFetched>
  ATTNFUSE_INLINE void dot(RowCursor keys, int64_t slot, int first, float scale) const {
    constexpr int kRows = kLanes / kWidth, kBytes = kPerLoad<Type> * kLanes * kSize<Type>;
    const float* const own = q + first * q_pitch;
    const RowCursor run = keys + slot;
    const RowCursor share = run + (kFetched < kRows ? first / kGroup * kFetched : 0);
    Floats sums[kLanes] = {};
    for (int64_t word = 0; word < q_pitch; word += kPerLoad<Type> * kLanes) {
      const int64_t offset = word * kSize<Type>;
      if (kFetched && (kBytes == kCacheLine || offset % kCacheLine == 0)) {
        share.prefetch_ahead<kFetched, kCacheLine, (kFetched < kRows)>(0, kFetched, offset);
      }
      ATTNFUSE_UNROLL for (int v = 0; v < kPerLoad<Type>; ++v) {
        Floats query[kWidth];
        ATTNFUSE_UNROLL for (int r = 0; r < kWidth; ++r) {
          query[r] = in_register(load<Floats>(own + r * q_pitch + word + v * kLanes));
        }
        ATTNFUSE_UNROLL for (int n = 0; n < kRows; ++n) {
          Floats key = vector_at<Type>(run.rows[n] + offset, v);
          if (kWidth > 1) key = in_register(key);
          ATTNFUSE_UNROLL for (int r = 0; r < kWidth; ++r) {
            sums[n * kWidth + r] = Format::multiply_add(key, query[r], sums[n * kWidth + r]);
          }
        }
      }
    }
    store(scores_of(first) + slot * kWidth, sum_each(sums) * scale);
  }

  template <class Type>
  __attribute__((noinline)) void weigh_slots(RowCursor values, KeyRange slots) const {
    const GroupProducts self = *this;
    const int groups = wide_groups();
    const auto wide = [&]<int kRun, int kVectors>(int64_t slot, int64_t dim) ATTNFUSE_INLINED {
      share_prefetching<lines_of<Type>(kVectors)>(
          groups, [&]<int kFetched>(int group) ATTNFUSE_INLINED {
            self.template weigh<Type, kGroup, kRun, kVectors, kFetched>(values, slot, dim,
                                                                        group * kGroup);
          });
    };
    for (int64_t step = slots.begin; step < slots.end; step += kStep) {
      if (groups) self.template for_each_piece<Type, kGroup>(step, wide);
      self.with_narrow_group([&]<int kWidth, bool kPrefetches>(int first) ATTNFUSE_INLINED {
        self.template for_each_piece<Type, kWidth>(
            step, [&]<int kRun, int kVectors>(int64_t slot, int64_t dim) ATTNFUSE_INLINED {
              constexpr int kFetched = kPrefetches * lines_of<Type>(kVectors);
              self.template weigh<Type, kWidth, kRun, kVectors, kFetched>(values, slot, dim, first);
            });
      });
    }
  }

  template <class Type>
  static constexpr int lines_of(int vectors) {
    return ceil_div(vectors * kLanes * kSize<Type>, kCacheLine);
  }

  // Cuts the values of one step of slots into register tiles: `run<rows, vectors>(slot, dim)`.
  template <class Type, int kWidth>
  ATTNFUSE_INLINE void for_each_piece(int64_t step, auto run) const {
    constexpr int kVectors = kWidth == kGroup ? kTileVectors : 4;
    // Rows to add between a load and a store of the sums. More rows save those, but with narrow
    // vectors that pays only where arithmetic, not memory, is the limit: for a whole group of
    // queries on 16-bit values.
    constexpr bool kIsLong = kLanes == 16 || (kWidth == kGroup && kSize<Type> <= 2);
    constexpr int kRun = kInPairs ? kStep : kIsLong ? 8 : 4;
    for (int64_t slot = step; slot < step + kStep; slot += kRun) {
      int64_t dim = 0;
      for (; dim + kVectors * kLanes <= out_pitch; dim += kVectors * kLanes) {
        run.template operator()<kRun, kVectors>(slot, dim);
      }
      for (; dim < out_pitch; dim += kPerLoad<Type> * kLanes) {
        run.template operator()<kRun, kPerLoad<Type>>(slot, dim);
      }
    }
  }

  // For each row's piece, it prefetches its group's `kFetched` lines of a later one.
  template <class Type, int kWidth, int kRun, int kVectors, int kFetched>
  ATTNFUSE_INLINE void weigh(RowCursor values, int64_t slot, int64_t dim, int first) const {
    constexpr bool kShares = kFetched < lines_of<Type>(kVectors);
    constexpr int kBytes = kShares ? kFetched * kCacheLine : kVectors * kLanes * kSize<Type>;
    const int64_t offset = dim * kSize<Type>, share = offset + kShares * first / kGroup * kBytes;
    float* const to = out + first * out_pitch + dim;
    const float* const weights = scores_of(first) + slot * kWidth;
    const RowCursor run = values + slot;
    const auto each_sum = [&](auto use) ATTNFUSE_INLINED {
      ATTNFUSE_UNROLL for (int n = 0; n < kWidth * kVectors; ++n) use(n / kVectors, n % kVectors);
    };
    Floats sums[kWidth][kVectors];
    each_sum([&](int r, int v) { sums[r][v] = load<Floats>(to + r * out_pitch + v * kLanes); });
    _Pragma("GCC unroll 1") for (int n = 0; n < kRun / Format::kDepth; ++n) {
      if (kFetched)
        run.prefetch_ahead<kRun, kBytes, kShares>(n * Format::kDepth, Format::kDepth, share);
      const char* const piece = in_register(run.rows[n] + offset);
      Floats value[kVectors];
      ATTNFUSE_UNROLL for (int v = 0; v < kVectors; ++v) {
        value[v] = kInPairs ? pairs_at(piece, run.rows[n + kPartner] + offset, v)
                            : vector_at<Type>(piece, v);
        if (kWidth > 1) value[v] = in_register(value[v]);
      }
      each_sum([&](int r, int v) {
        sums[r][v] = Format::multiply_add(splat(load<float>(weights + n * kWidth + r)), value[v],
                                          sums[r][v]);
      });
    }
    each_sum([&](int r, int v) { store(to + r * out_pitch + v * kLanes, sums[r][v]); });
  }
};

}  // namespace
}  // namespace attnfuse
