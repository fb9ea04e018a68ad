// Remembers the plan of each kind of call, and the sizes for which its checks still hold.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "description.h"

namespace attnfuse {

class Memo {
 public:
  // For one of `Description::sizes`: its least and greatest value, and the index of the size that
  // it must equal, which may be its own.
  using Guard = std::array<int64_t, 3>;

  // The plan of a call that passes the same checks as this one, or None. A plan that was last used
  // with other sizes is asked for its successor: `plan.resized(tensors, options)`.
  py::object find(py::tuple tensors, py::tuple options, py::tuple results) {
    Description call;
    if (!describe(call, tensors, options, results)) return py::none();
    const auto bucket = entries_.find(call.kind);
    if (bucket == entries_.end()) return py::none();
    auto& entries = bucket->second;
    const auto found = std::ranges::find_if(entries, [&](auto& x) { return x->admits(call); });
    if (found == entries.end()) return py::none();
    std::rotate(entries.begin(), found, found + 1);  // The next call is likely to be the same.

    // Python may switch threads in `resized`, and another may empty the memo.
    const std::shared_ptr<Entry> entry = entries.front();
    if (entry->sizes == call.sizes) return entry->plan;
    py::object plan = py::object(entry->plan).attr("resized")(tensors, options);
    const py::object old = std::exchange(entry->plan, plan);
    entry->sizes = std::move(call.sizes);
    return plan;
  }

  // `guards()` is called only if the call can be remembered.
  void keep(py::tuple tensors, py::tuple options, py::tuple results, py::object plan,
            py::function guards) {
    Description call;
    if (!describe(call, tensors, options, results)) return;
    const auto entry =
        std::make_shared<Entry>(guards().cast<std::vector<Guard>>(), call.sizes, plan);
    if (!entry->admits(call)) throw std::logic_error("a call must meet its own guards");
    if (count_ == kCapacity) clear();
    auto& entries = entries_[call.kind];
    entries.insert(entries.begin(), entry);
    ++count_;
  }

  void clear() {
    count_ = 0;
    std::exchange(entries_, {});  // Freeing a plan runs Python, so the map is empty by then.
  }

  size_t size() const { return count_; }

 private:
  static constexpr size_t kCapacity = 1024;

  struct Entry {
    std::vector<Guard> guards;
    std::vector<int64_t> sizes;  // those that `plan` is for
    py::object plan;

    bool admits(const Description& call) const {
      if (guards.size() != call.sizes.size()) return false;
      for (size_t n = 0; n < guards.size(); ++n) {
        const auto [least, greatest, twin] = guards[n];
        const int64_t size = call.sizes[n];
        if (size < least || size > greatest || size != call.sizes.at(twin)) return false;
      }
      return true;
    }
  };

  static bool describe(Description& call, py::tuple tensors, py::tuple options, py::tuple results) {
    call.kind.reserve(192);
    call.sizes.reserve(48);
    return call.read_tensors(tensors) && call.read_tensors(results) && call.read_options(options);
  }

  std::unordered_map<std::string, std::vector<std::shared_ptr<Entry>>> entries_;
  size_t count_ = 0;
};

}  // namespace attnfuse
