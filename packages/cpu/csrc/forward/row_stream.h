// How decoding reads keys and values: once, in place, and in the order that memory is quickest in.
#pragma once

#include "../tiles/keys.h"
#include "../vectors/memory.h"
#include "../vectors/prefetch.h"

namespace attnfuse {
namespace {

constexpr int kGroup = 4;  // queries that share each vector of keys or values loaded

// Zen 5 is quickest on one stream that is prefetched far ahead, and Zen 3 and 4 on several side by
// side. Other CPUs go by the width of their vectors. With more queries than one group, all need the
// long lead of a single stream, or reading and multiplying would take turns.
inline int row_streams(const Call& call) {
  if (call.max_q_len * call.group > kGroup) return 1;
#if defined(__AVX512F__)
  if (call.is_on_zen4) return kStreams;
#endif
  return kLanes == 16 ? 1 : kStreams;
}

// The order in which a block's keys are read. The block is cut into `streams` equal parts, and
// successive "slots" take a key from each part in turn. Spare slots pad it to a multiple of kStep.
struct SlotOrder {
  static constexpr int kStep = 16;
  static_assert(kBlockKeys % kStep == 0 && kStep % kLanes == 0 && kStep % kStreams == 0);

  explicit SlotOrder(int64_t keys = 0, int streams = 1)
      : keys(keys), slots(round_up(keys, kStep)), streams(streams), per_stream(slots / streams) {}

  int64_t key_at(uint64_t slot) const {
    return streams == 1 ? slot : slot % kStreams * per_stream + slot / kStreams;
  }
  void for_each_spare(auto use) const {
    for (int64_t n = keys; n < slots; ++n)
      use(streams == 1 ? n : n % per_stream * streams + n / per_stream);
  }

  int64_t keys, slots, streams, per_stream;
};

// A place in a `RowStream`. A product reads a run of rows from here, a piece of each at a time.
struct RowCursor {
  const char* const* rows;
  int64_t ahead;  // how many slots further on to prefetch
  bool adjacent;  // whether each row of a run starts where the one before it ends

  RowCursor operator+(int64_t slots) const { return {rows + slots, ahead, adjacent}; }

  // For reading `kBytes` at `offset` in `count` rows of a run of `kRun`: asks for as much of a
  // later run. Asking in the order of its addresses, rather than piece by piece, is a sixth faster.
  // `kToL2` keeps the lines from pushing out rows that other queries have yet to read.
  template <int kRun, int kBytes, bool kToL2>
  ATTNFUSE_INLINE void prefetch_ahead(int first, int count, int64_t offset) const {
    const auto ask = [](const char* from, int bytes) ATTNFUSE_INLINED {
      ATTNFUSE_UNROLL for (int n = 0; n < bytes; n += kCacheLine)
          __builtin_prefetch(from + n, 0, kToL2 ? 2 : 3);
    };
    if (kLanes == 16 && adjacent) {
      return ask(rows[ahead] + offset * kRun + first * kBytes, count * kBytes);
    }
    ATTNFUSE_UNROLL for (int n = 0; n < count; ++n) ask(rows[ahead + first + n] + offset, kBytes);
  }
};

// A block of keys or values, as pointers to rows of whole vectors. Other rows are copied first.
class RowStream {
 public:
  static constexpr int64_t kMaxKeys = 16 * kBlockKeys;

  static bool can_stay(const View& view, int64_t dims) {
    return dims % (view.dtype == DType::kBFloat16 ? 2 * kLanes : kLanes) == 0 &&
           view.strides[3] == size_of_float(view.dtype);
  }

  RowStream(const Call& call, const View& view, int64_t dims, Arena& arena)
      : dims_(dims),
        in_place_(can_stay(view, dims)),
        streams_(row_streams(call)),
        adjacent_(streams_ == 1 && view.strides[2] == dims * view.strides[3] &&
                  call.page_size % SlotOrder::kStep == 0),
        dtype_(in_place_ ? view.dtype : DType::kFloat32),
        ahead_(slots_ahead(max<int64_t>(dims * view.strides[3], kCacheLine))),
        rows_(arena.take<const char*>(kMaxKeys + ahead_)),
        scales_(arena.take<float>(in_place_ && view.scales ? kMaxKeys + kLanes : 0)),
        is_scaled_(in_place_ && view.scales),
        copy_(arena.take<float>(in_place_ ? 0 : kMaxKeys * padded_pitch(dims))) {}

  // Spare slots repeat the first key, and must get no weight.
  void locate(const HeadRows& head, KeyRange keys, SlotOrder order) {
    const int64_t pitch = padded_pitch(dims_), length = order.per_stream;
    if (!in_place_) head.read(keys, dims_, copy_, pitch);
    for (int stream = 0; stream < streams_; ++stream) {
      const int64_t first = stream * length;
      const KeyRange part = keys & KeyRange{keys.begin + first, keys.begin + first + length};
      if (!in_place_) {
        place_rows(stream, copy_ + first * pitch, pitch * sizeof(float), part.size());
        continue;
      }
      head.for_each_run(part, [&](int64_t n, const char* row, int64_t count) {
        place_rows(stream + n * streams_, row, head.view.strides[2], count);
      });
      if (!is_scaled_) continue;
      head.scales().for_each_run(part, [&](int64_t n, const char* scale, int64_t count) {
        place_scales(stream + n * streams_, scale, head.view.scales->strides[2], count);
      });
    }
    order.for_each_spare([&](int64_t slot) {
      rows_[slot] = rows_[0];
      if (is_scaled_) scales_[slot] = 0;
    });
    beyond_ = rows_ + order.slots;
    const char* const first = rows_[0];
    for (auto *slot = beyond_, *end = slot + ahead_; slot < end; ++slot) *slot = first;
  }

  // Names the rows that are read after the located ones, so that prefetching runs on into them.
  void set_next_rows(const HeadRows& head, KeyRange keys) {
    head.for_each(keys & KeyRange{0, keys.begin + ahead_},
                  [to = beyond_](int64_t n, const char* row) { to[n] = row; });
  }

  // Applies 8-bit rows' scales to the [slot][width] scores or weights, which is cheaper than
  // scaling the rows. A negative scale also adds the center's scores, given as [slot][width] for
  // one vector's slots.
  void scale(float* dense, int64_t slots, int width, Floats of_center = Floats{}) const {
    if (!is_scaled_) return;
    const Ints owners = lane_numbers() >> __builtin_ctz(width);
    for (int64_t slot = 0; slot < slots; slot += kLanes / width, dense += kLanes) {
      const Floats scales = permute(load<Floats>(scales_ + slot), owners);
      store(dense, fma(load<Floats>(dense), scales, scales < 0 ? of_center : Floats{}));
    }
  }

  DType dtype() const { return dtype_; }
  RowCursor at(int64_t slot) const { return {rows_ + slot, ahead_, adjacent_}; }

 private:
  // For 8-bit rows, these two would take a sixth of the time if they went one slot at a time.
  void place_rows(int64_t slot, const void* first, int64_t stride, int64_t count) {
    const char **const to = rows_ + slot, *const row = static_cast<const char*>(first);
    int64_t n = 0;
    if (streams_ == 1) {
      constexpr int kEach = sizeof(WordPairs) / sizeof(row);
      WordPairs rows = {};
      for (int lane = 0; lane < kEach; ++lane) rows[lane] = uintptr_t(row) + lane * stride;
      for (; n + kEach <= count; n += kEach, rows += kEach * stride) store(to + n, rows);
    }
    for (const int streams = streams_; n < count; ++n) to[n * streams] = row + n * stride;
  }
  void place_scales(int64_t slot, const char* first, int64_t stride, int64_t count) {
    float* const to = scales_ + slot;
    int64_t n = 0;
    if (streams_ == 1 && stride == sizeof(float)) {
      for (; n + kLanes <= count; n += kLanes) store(to + n, load<Floats>(first + n * stride));
    }
    for (const int streams = streams_; n < count; ++n)
      to[n * streams] = load<float>(first + n * stride);
  }

  // A lone stream looks whole steps ahead, so that a later run lies within one page too.
  int64_t slots_ahead(int64_t row_bytes) const {
    constexpr int64_t kBytesAlone = 8192, kBytesEach = 512;
    if (streams_ == 1) return round_up(ceil_div(kBytesAlone, row_bytes), SlotOrder::kStep);
    return ceil_div(kBytesEach, row_bytes) * streams_;
  }

  const int64_t dims_;
  const bool in_place_;
  const int streams_;
  const bool adjacent_;
  const DType dtype_;
  const int64_t ahead_;
  const char** const rows_;  // [slot]
  float* const scales_;      // [slot]
  const bool is_scaled_;     // whether the rows have yet to be multiplied by those
  float* const copy_;
  const char** beyond_ = nullptr;
};

}  // namespace
}  // namespace attnfuse
