// Where each sequence's tokens lie, and which of them see each other. Lengths stay on the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ATTNFUSE_ANYWHERE __host__ __device__
#else
#define ATTNFUSE_ANYWHERE
#endif

namespace attnfuse {

enum class DType { kFloat32, kBfloat16, kFloat16, kInt32, kInt64 };
enum class Storage { kDense, kPacked, kPaged };

// A tensor as [B, H, S, D]. Packed tokens are one long sequence, and pages are a batch.
struct View {
  char* data;
  DType dtype;
  Storage storage;
  int64_t shape[4];
  int64_t strides[4];  // In bytes, and 0 where the size is 1.

  ATTNFUSE_ANYWHERE char* row(int64_t b, int64_t h, int64_t i) const {
    return data + b * strides[0] + h * strides[1] + i * strides[2];
  }
};

struct Token {
  int sequence, position;
};

ATTNFUSE_ANYWHERE inline int clamped(int x, int low, int high) {
  return x < low ? low : x > high ? high : x;
}

// The queries of a call, or its keys. Any of the arrays may be null, and nothing that they hold
// can lead outside a tensor.
struct Side {
  int batch, longest;
  int tokens;             // How far `starts` may reach.
  const int32_t* starts;  // [B + 1]
  const int32_t* lens;    // [B]
  const int32_t* pages;   // [B, pages_per_sequence]
  int64_t pages_per_sequence;

  ATTNFUSE_ANYWHERE int start(int b) const { return clamped(starts[b], 0, tokens); }

  // A plan may have room for more sequences than there are. Those are empty.
  ATTNFUSE_ANYWHERE int length(int b) const {
    if (b >= batch) return 0;
    const int room = starts ? clamped(start(b + 1) - start(b), 0, longest) : longest;
    return lens ? clamped(lens[b], 0, room) : room;
  }

  // Whose row of `view` this is. Rows past the last packed sequence belong to sequence `batch`.
  ATTNFUSE_ANYWHERE Token token(const View& view, int b, int i) const {
    if (view.storage == Storage::kDense) return {b, i};
    int low = 0;
    for (int high = batch; low < high;) {
      const int middle = (low + high + 1) / 2;
      start(middle) <= i ? low = middle : high = middle - 1;
    }
    return {low, i - start(low)};
  }

  ATTNFUSE_ANYWHERE char* row(const View& view, int h, Token token) const {
    const auto [b, i] = token;
    if (view.storage == Storage::kDense) return view.row(b, h, i);
    if (view.storage == Storage::kPacked) return view.row(0, h, start(b) + i);
    const int page_size = view.shape[2];
    const int page = pages[b * pages_per_sequence + i / page_size];
    return view.row(clamped(page, 0, view.shape[0] - 1), h, i % page_size);
  }
};

struct Range {
  int64_t begin, end;

  ATTNFUSE_ANYWHERE bool empty() const { return begin >= end; }
};

struct Sequences {
  Side queries, keys;
  int64_t left, right;  // As in `Problem`, with a huge number for no bound.
  bool bottom_right;

  ATTNFUSE_ANYWHERE const Side& side(bool of_keys) const { return of_keys ? keys : queries; }

  // The keys that a query sees, or the queries that see a key. Padding has none.
  ATTNFUSE_ANYWHERE Range partners(bool of_keys, Token token) const {
    const int own = side(of_keys).length(token.sequence);
    const int other = side(!of_keys).length(token.sequence);
    if (token.position < 0 || token.position >= own) return {0, 0};
    const int64_t diagonal = token.position + (bottom_right ? other - own : 0);
    const int64_t begin = diagonal - (of_keys ? right : left);
    const int64_t end = diagonal + (of_keys ? left : right) + 1;
    return {begin < 0 ? 0 : begin, end < other ? end : other};
  }
};

}  // namespace attnfuse
