// Lets tasks add to shared gradients in a fixed order, so that every run gives the same bits.
//
// A task may add to a block of keys once its predecessor is past that block, so a chain of tasks
// moves through the keys as a wave. Tasks start in order, so a predecessor is never left waiting.
#pragma once

#include <sched.h>

#include "abi.h"
#include "memory.h"

namespace attnfuse {
namespace {

class Turns {
 public:
  // The predecessor of task n is task `n - stride`.
  Turns(int64_t tasks, int64_t stride) : stride_(stride), progress_(tasks) {}

  // Runs `add` when all earlier tasks of the chain have finished with the keys before `end`.
  template <class Add>
  void take(int64_t task, int64_t end, Add add) const {
    while (task >= stride_ && __atomic_load_n(&progress_[task - stride_], __ATOMIC_ACQUIRE) < end) {
      sched_yield();
    }
    add();
    __atomic_store_n(&progress_[task], end, __ATOMIC_RELEASE);
  }

  void finish(int64_t task) const {
    take(task, kUnbounded, [] {});
  }

 private:
  const int64_t stride_;
  const Shared<int64_t> progress_;
};

}  // namespace
}  // namespace attnfuse
