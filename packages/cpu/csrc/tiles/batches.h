// How tasks are handed to threads.
#pragma once

#include "../abi.h"
#include "../vectors/memory.h"

namespace attnfuse {
namespace {

// Which tasks a thread takes together. Batches shrink toward the end, so threads finish together.
class Batches {
 public:
  struct Range {
    int64_t begin, end;
  };

  // A batch has at most `most` runs of `run_length` tasks.
  Batches(const Pool& pool, int64_t tasks, int64_t most, int64_t run_length = 1)
      : runs_(tasks / run_length),
        run_length_(run_length),
        threads_(pool.threads),
        most_(max<int64_t>(most, 1)),
        full_(max<int64_t>(runs_ / (most_ * threads_) - (threads_ > 1), 0) * threads_) {}

  int64_t count() const {
    int64_t count = full_, left = runs_ - full_ * most_;
    for (; size_for(left) > 1; count += threads_) left -= threads_ * size_for(left);
    return count + left;
  }

  Range operator[](int64_t index) const {
    int64_t first = 0, size = most_;
    if (index >= full_) {
      index -= full_, first = full_ * most_;
      for (; (size = size_for(runs_ - first)) > 1 && index >= threads_; index -= threads_) {
        first += threads_ * size;
      }
    }
    return {(first + index * size) * run_length_, (first + (index + 1) * size) * run_length_};
  }

 private:
  // A round of the threads takes half of what is left.
  int64_t size_for(int64_t left) const { return ceil_div(left, 2 * threads_); }

  const int64_t runs_, run_length_, threads_, most_, full_;
};

// Calls `method(index, has_next)` for each index, on a `Task(job, arena)` in the thread's own
// scratch. `has_next` says that the thread also has the index after this one.
template <class Task, auto kMethod, class Job>
void run_tasks(const Pool& pool, const Batches& batches, const Job& job) {
  struct Context {
    const Job& job;
    const Batches& batches;
  };
  const Context context = {job, batches};
  Arena counter(nullptr);
  Task(job, counter);
  const Pool::Task run = [](const void* erased, int64_t index, char* scratch) {
    const auto& [job, batches] = *static_cast<const Context*>(erased);
    Arena arena(scratch);
    Task task(job, arena);
    const auto [begin, end] = batches[index];
    for (int64_t n = begin; n < end; ++n) (task.*kMethod)(n, n + 1 < end);
  };
  pool.run(pool, batches.count(), counter.used(), run, &context);
}

}  // namespace
}  // namespace attnfuse
