// Lets tasks add to shared gradients in a fixed order, so that every run gives the same bits.
//
// A task may add to a block of keys once its predecessor is past that block, so a chain of tasks
// moves through the keys as a wave. Tasks start in order, so a predecessor is never left waiting.
#pragma once

#include <sched.h>

#include "../abi.h"
#include "../vectors/memory.h"

namespace attnfuse {
namespace {

class Turns {
 public:
  explicit Turns(int64_t tasks) : progress_(tasks) {}

  // Runs `add` when the task's predecessor, if it has one, is done with the keys before `end`.
  template <class Add>
  void take(int64_t task, int64_t predecessor, int64_t end, Add add) const {
    while (predecessor >= 0 && __atomic_load_n(&progress_[predecessor], __ATOMIC_ACQUIRE) < end) {
      sched_yield();
    }
    add();
    __atomic_store_n(&progress_[task], end, __ATOMIC_RELEASE);
  }

 private:
  const Shared<int64_t> progress_;
};

}  // namespace
}  // namespace attnfuse
