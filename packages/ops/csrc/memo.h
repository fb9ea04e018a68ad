// Remembers what was decided for each kind of call, and the sizes for which that still holds.
// runtime/memo.py describes `Entry` and `Length`.
#pragma once

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <vector>

#include "pattern.h"

namespace attnfuse {

// Reads one of torch's settings: the first function is called with nothing, and each other one with
// the last result. They are all built in, so no Python runs.
using Probe = std::vector<py::object>;

inline bool is_on(const Probe& probe) {
  py::object value = checked(PyObject_CallNoArgs(probe[0].ptr()));
  for (size_t n = 1; n < probe.size(); ++n)
    value = checked(PyObject_CallOneArg(probe[n].ptr(), value.ptr()));
  return py::bool_(value);
}

class Memo {
 public:
  Memo(py::type length_type, std::vector<Probe> watchers, std::vector<Probe> switches)
      : length_type_(length_type), watchers_(watchers), switches_(switches) {}

  bool is_watched() const { return std::ranges::any_of(watchers_, is_on); }

  // Runs a call without the dispatcher, as `owner(*given)` bound its kind. None if it can't.
  py::object enter(py::handle owner, py::tuple given) {
    Description call(true);
    if (is_watched() || !describe(call, owner, given)) return py::none();
    call.note(TorchAbi::get().grad_mode());
    for (const Probe& probe : switches_) call.note(is_on(probe));
    std::shared_ptr<Entry> entry = lookup(call);
    if (!entry) entry = add(call, owner, given, owner(*given));

    const py::object value = entry->value.filled(call);
    if (value.is_none()) return value;
    if (!is_sequence(value)) return checked(PyObject_Call(value.ptr(), given.ptr(), nullptr));
    const auto items = items_of(value);
    return checked(PyObject_Vectorcall(items[0], items.data() + 1, items.size() - 1, nullptr));
  }

  // The value that was kept for a call like this one, or None.
  py::object find(py::handle owner, py::tuple given) {
    Description call;
    const auto entry = describe(call, owner, given) ? lookup(call) : nullptr;
    return entry ? entry->value.filled(call) : py::none();
  }

  void keep(py::handle owner, py::tuple given, py::handle entry) {
    if (Description call; describe(call, owner, given)) add(call, owner, given, entry);
  }

  void clear() {
    count_ = 0;
    std::exchange(entries_, {});  // Freeing an entry runs Python, so the map is empty by then.
  }

  size_t size() const { return count_; }

 private:
  static constexpr size_t kCapacity = 1024;

  // One of `Description::sizes` must lie within bounds, and equal its twin, which may be itself.
  struct Guard {
    size_t size, twin;
    int64_t least, greatest;
  };

  struct Entry {
    py::object owner;  // The kind holds its address.
    std::vector<Guard> guards;
    std::vector<int64_t> strides;  // empty unless they are pinned
    Pattern value;

    bool admits(const Description& call) const {
      return std::ranges::all_of(guards,
                                 [&](const Guard& guard) {
                                   const int64_t size = call.sizes[guard.size];
                                   return guard.least <= size && size <= guard.greatest &&
                                          size == call.sizes[guard.twin];
                                 }) &&
             (strides.empty() || std::ranges::equal(strides, call.strides));
    }
  };

  static bool describe(Description& call, py::handle owner, py::tuple given) {
    return call.note('w', owner.ptr()) && call.read(given);
  }

  // The result outlives the memo, which another thread may empty whenever Python runs.
  std::shared_ptr<Entry> lookup(const Description& call) {
    const auto bucket = entries_.find(call.kind);
    if (bucket == entries_.end()) return nullptr;
    auto& entries = bucket->second;
    const auto found = std::ranges::find_if(entries, [&](auto& x) { return x->admits(call); });
    if (found == entries.end()) return nullptr;
    std::rotate(entries.begin(), found, found + 1);  // The next call is likely to be the same.
    return entries.front();
  }

  std::shared_ptr<Entry> add(const Description& call, py::handle owner, py::tuple given,
                             py::handle decided) {
    std::vector<Description::Place> places;
    Description again;
    again.places = &places;
    if (!again.read(given) || again.sizes != call.sizes)
      throw std::runtime_error("attnfuse's arguments changed while it was checking them");
    const auto index_of = [&](py::handle place) -> size_t {
      const auto [owner, index] = place.cast<std::pair<py::handle, size_t>>();
      const auto found = std::ranges::find(places, Description::Place(owner.ptr(), index));
      if (found == places.end()) throw std::logic_error("a length must be one of the call's");
      return found - places.begin();
    };
    const auto size_of = [&](py::handle x) -> int {
      return py::isinstance(x, length_type_) ? index_of(py::list(x.attr("places"))[0]) : -1;
    };

    const auto entry =
        std::make_shared<Entry>(Entry{py::reinterpret_borrow<py::object>(owner),
                                      {},
                                      {},
                                      Pattern(decided.attr("value"), call, size_of)});
    if (const py::object lengths = decided.attr("lengths"); !lengths.is_none()) {
      std::vector<bool> is_free(places.size());
      for (py::handle length : lengths) {
        for (py::handle place : length.attr("places")) {
          is_free[index_of(place)] = true;
          entry->guards.push_back({index_of(place), size_t(size_of(length)),
                                   length.attr("least").cast<int64_t>(),
                                   length.attr("greatest").cast<int64_t>()});
        }
      }
      if (entry->guards.empty() && call.is_direct)
        entry->strides.assign(call.strides.begin(), call.strides.end());
      for (size_t n = 0; n < places.size(); ++n) {
        if (!is_free[n]) entry->guards.push_back({n, n, call.sizes[n], call.sizes[n]});
      }
    }
    if (!entry->admits(call)) throw std::logic_error("a call must meet its own guards");
    if (decided.attr("is_final").cast<bool>()) {
      if (count_ >= kCapacity) clear();
      auto& entries = entries_[call.kind];
      entries.insert(entries.begin(), entry);
      ++count_;
    }
    return entry;
  }

  const py::object length_type_;
  const std::vector<Probe> watchers_, switches_;
  std::unordered_map<std::pmr::string, std::vector<std::shared_ptr<Entry>>> entries_;
  size_t count_ = 0;
};

}  // namespace attnfuse
