// Lets tasks add to shared gradients in a fixed order, so that every run gives the same bits.
//
// A task may add to a block of keys once those before it in its chain are past that block, so the
// chain moves through the keys as a wave. Tasks start in order, so none waits for an unstarted one.
#pragma once

#include <sched.h>

#include "../abi.h"
#include "../vectors/memory.h"

namespace attnfuse {
namespace {

// How far a task has come. Each has its own cache line, as other threads keep reading it.
struct alignas(kCacheLine) Progress {
  int64_t end;
};

// One task's place in a chain.
struct Turn {
  Progress* own;  // null if there is no chain
  // The task waits on the nearest earlier one that has not left: `distance` before its own.
  int64_t stride, earlier, distance = stride;

  // Runs `add` once the earlier tasks are done with the keys before `end`.
  void take(int64_t end, auto add) {
    while (own && earlier > 0) {
      const int64_t reached = __atomic_load_n(&own[-distance].end, __ATOMIC_ACQUIRE);
      if (reached == kLeft) {
        --earlier, distance += stride;
      } else if (reached >= end) {
        break;
      } else {
        sched_yield();
      }
    }
    add();
    publish(end);
  }

  // A short task does not wait for a long one before it. Later ones look past it instead.
  void leave() { publish(kLeft); }

 private:
  static constexpr int64_t kLeft = -1;

  void publish(int64_t end) {
    if (own) __atomic_store_n(&own->end, end, __ATOMIC_RELEASE);
  }
};

}  // namespace
}  // namespace attnfuse
