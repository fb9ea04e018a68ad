// A cache's tensors, and the pages that a step takes: those that attnfuse_ops/cache/pages.py would.
#pragma once

#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "../binding/bound_call.h"
#include "../vectors/rows.h"

namespace attnfuse {
namespace {

// The tensors of a `Store`, which attnfuse_core/store.py describes.
struct Cache {
  explicit Cache(py::handle store)
      : values(to_view(ATTNFUSE_FIELD(store, values), "bhsd")),
        key_scales(to_view(ATTNFUSE_FIELD(store, key_scales), "bhsd")),
        value_scales(to_view(ATTNFUSE_FIELD(store, value_scales), "bhsd")),
        centers(to_view(ATTNFUSE_FIELD(store, key_centers), "bhd")),
        dropped(to_view(ATTNFUSE_FIELD(store, dropped), "b")) {
    const TorchTensor pool(ATTNFUSE_FIELD(store, keys)), counts(ATTNFUSE_FIELD(store, lengths));
    keys = to_view(pool, "bhsd"), lengths = to_view(counts, "b");
    batch = counts.sizes()[0], pages = pool.sizes()[0] - 1, page_size = pool.sizes()[2];
    if (key_scales.data) keys.scales = &key_scales, values.scales = &value_scales;
    if (const py::handle given = ATTNFUSE_FIELD(store, table); !given.is_none()) {
      const TorchTensor entries(given);
      table = to_view(entries, "bs"), width = entries.sizes()[1];
    }
    if (dropped.data) {
      window = ATTNFUSE_FIELD(store, window).cast<int64_t>();
      reach = window + ATTNFUSE_FIELD(store, max_rollback).cast<int64_t>();
    }
  }

  static int64_t& at(const View& view, int64_t slot, int64_t column = 0) {
    return *reinterpret_cast<int64_t*>(address(view, slot, 0, column));
  }
  bool has_dense_rows() const {
    const auto is_dense = [](const View& x) {
      return !x.data || x.strides[3] <= size_of_float(x.dtype);
    };
    return is_dense(keys) && is_dense(values) && is_dense(centers);
  }
  int64_t pages_for(int64_t tokens) const { return ceil_div(tokens, page_size); }
  int64_t pages_dropped(int64_t slot) const {
    return dropped.data ? at(dropped, slot) / page_size : 0;
  }
  // How far a sequence reaches into its pages.
  int64_t held(int64_t slot) const { return at(lengths, slot) - pages_dropped(slot) * page_size; }
  int64_t pages_held(int64_t slot) const { return min(pages_for(held(slot)), width); }

  View keys, values, key_scales, value_scales, centers, lengths, dropped, table = {};
  int64_t batch, pages, page_size, width = 1, window = 0, reach = 0;
};

// A sequence that a step extends. It holds `start` tokens, and will hold `end`.
struct Extension {
  int64_t slot, start, end;
  int64_t lead;              // how many dropped tokens attention counts ahead of those
  int64_t* pages = nullptr;  // its row of the table, as that will be
  int64_t shared_page = -1;  // a page that it leaves for a copy, if any
};

// Of the holders of a page, only the longest may write on in it, or the last of several as long.
void find_shared_pages(const Cache& cache, std::span<Extension> step) {
  const auto rank = [&](int64_t slot) { return std::pair{Cache::at(cache.lengths, slot), slot}; };
  const auto goes_on = [&](Extension& x) { return x.end > x.start && x.start % cache.page_size; };
  std::set<int64_t> columns;  // Holders have a page for the same tokens, so only these can match.
  std::unordered_map<int64_t, std::pair<int64_t, int64_t>> highest;
  for (Extension& x : step) {
    if (!goes_on(x)) continue;
    columns.insert(rank(x.slot).first / cache.page_size);
    highest[x.pages[x.start / cache.page_size]] = {};
  }
  for (int64_t slot = 0; slot < cache.batch; ++slot) {
    const int64_t first = cache.pages_dropped(slot), end = first + cache.pages_held(slot);
    for (auto n = columns.lower_bound(first); n != columns.end() && *n < end; ++n) {
      const auto found = highest.find(Cache::at(cache.table, slot, *n - first));
      if (found != highest.end()) found->second = std::max(found->second, rank(slot));
    }
  }
  for (Extension& x : step) {
    if (!goes_on(x)) continue;
    const int64_t page = x.pages[x.start / cache.page_size];
    if (highest[page] > rank(x.slot)) x.shared_page = page;
  }
}

// Fills in the step's rows of the table with the lowest free pages, which it lists in `fresh`.
// False if there are too few. `taken` starts with the pages that other threads' steps were given.
bool claim_pages(const Cache& cache, std::span<Extension> step, std::vector<int64_t> taken,
                 std::vector<int64_t>& fresh) {
  find_shared_pages(cache, step);
  std::vector<int64_t*> wanted;
  for (const Extension& x : step) {
    const int64_t kept = cache.pages_for(x.start) - (x.shared_page >= 0);
    for (int64_t n = kept; n < cache.pages_for(x.end); ++n) wanted.push_back(x.pages + n);
  }
  if (wanted.empty()) return true;
  for (int64_t slot = 0; slot < cache.batch; ++slot) {
    for (int64_t n = 0, end = cache.pages_held(slot); n < end; ++n)
      taken.push_back(Cache::at(cache.table, slot, n));
  }
  std::vector<bool> is_taken(min<int64_t>(cache.pages, taken.size() + wanted.size()));
  for (const size_t page : taken) {
    if (page < is_taken.size()) is_taken[page] = true;
  }
  for (size_t page = 0; page < is_taken.size() && fresh.size() < wanted.size(); ++page) {
    if (!is_taken[page]) *wanted[fresh.size()] = page, fresh.push_back(page);
  }
  return fresh.size() == wanted.size();
}

}  // namespace
}  // namespace attnfuse
