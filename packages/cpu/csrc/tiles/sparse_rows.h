// What a sparse mask shows to one tile of queries. attnfuse_core/sparse.py describes its runs.
#pragma once

#include "../abi.h"
#include "../products/gemm.h"
#include "keys.h"

namespace attnfuse {
namespace {

class SparseRows {
 public:
  // Without a sparse mask, everything is visible.
  void clear() { list_count_ = 0; }
  bool is_given() const { return list_count_; }

  // Takes in a lane's row of `sparse_queries`. Adjacent lanes mostly share a list of runs.
  void add(const Call& call, int lane, const char* row) {
    const auto field = [&](int n) {
      return load<int32_t>(row + n * call.sparse_queries.strides[3]);
    };
    const int64_t first = min<int64_t>(max(field(0), 0), call.sparse_run_count);
    const int64_t end = min<int64_t>(max<int64_t>(field(1), first), call.sparse_run_count);
    const List list = {call.sparse_runs + first, call.sparse_runs + end, 0};
    int n = list_count_ - 1;
    while (n >= 0 && (lists_[n].first != list.first || lists_[n].end != list.end)) --n;
    if (n < 0) lists_[n = list_count_++] = list;
    lists_[n].bits |= field(2);
    list_of_[lane / kLanes][lane % kLanes] = n;
    bit_[lane / kLanes][lane % kLanes] = field(2);
  }

  // No query sees a key from `key` up to the one returned.
  int64_t skip_from(int64_t key) const {
    int64_t next = kUnbounded;
    for (int n = 0; n < list_count_; ++n) {
      const MaskRun* run = lists_[n].first_past(key);
      if (run != lists_[n].end) next = min(next, max<int64_t>(run->begin, key));
    }
    return next;
  }

  // From the first of these keys that some query sees, to the last.
  KeyRange trimmed(KeyRange keys) const {
    if (!list_count_) return keys;
    KeyRange seen = {keys.end, keys.begin};
    for (int n = 0; n < list_count_; ++n) {
      lists_[n].for_each(keys, [&](KeyRange run, uint32_t word) {
        if (word & lists_[n].bits) seen = seen | run;
      });
    }
    return seen;
  }

  bool shows_all(KeyRange keys) const {
    for (int n = 0; n < list_count_; ++n) {
      const MaskRun* run = lists_[n].first_past(keys.begin);
      if (run == lists_[n].end || run->begin > keys.begin || run->end < keys.end ||
          (lists_[n].bits & ~run->word)) {
        return false;
      }
    }
    return true;
  }

  // `scores` has a strip for each of the keys.
  void hide(KeyRange keys, Strip* scores, int vectors) const {
    for (int n = 0; n < list_count_; ++n) {
      for (int v = 0; v < vectors; ++v) {
        const Words bit = list_of_[v] == n ? bit_[v] : 0;
        if (!any((Ints)bit)) continue;
        int64_t done = keys.begin;
        const auto hide_up_to = [&](int64_t end, uint32_t word) {
          const Words hidden = bit & ~word;
          for (int64_t key = any((Ints)hidden) ? done : end; key < end; ++key) {
            Floats& score = scores[key - keys.begin][v];
            score = hidden != 0 ? -kInfinity : score;
          }
          done = max(done, end);
        };
        lists_[n].for_each(keys, [&](KeyRange run, uint32_t word) {
          if (done < run.begin) hide_up_to(run.begin, 0);
          hide_up_to(run.end, word);
        });
        hide_up_to(keys.end, 0);
      }
    }
  }

 private:
  struct List {
    const MaskRun *first, *end;
    uint32_t bits;  // of the lanes that have this list

    const MaskRun* first_past(int64_t key) const {
      const MaskRun* low = first;
      for (const MaskRun* high = end; low < high;) {
        const MaskRun* middle = low + (high - low) / 2;
        middle->end > key ? high = middle : low = middle + 1;
      }
      return low;
    }

    ATTNFUSE_INLINE void for_each(KeyRange keys, auto use) const {
      for (const MaskRun* run = first_past(keys.begin); run < end && run->begin < keys.end; ++run) {
        use(keys & KeyRange{run->begin, run->end}, run->word);
      }
    }
  };

  int list_count_;
  Ints list_of_[kTileVectors];
  Words bit_[kTileVectors];
  List lists_[kTileWidth];
};

}  // namespace
}  // namespace attnfuse
