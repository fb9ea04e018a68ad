// A `Pool` on torch's own threads, so that `torch.set_num_threads` holds and no cores are shared.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "../abi.h"
#include "../torch_abi.h"

namespace attnfuse {

// While this lives, a result below the smallest normal float becomes 0. A peaked softmax is full of
// them, and on x86 each one takes the time of a hundred others.
class FlushToZero {
#if defined(__x86_64__)
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

class TorchPool : public Pool {
 public:
  TorchPool() : Pool{torch_threads(), &TorchPool::run_tasks} {}

  // Waking a thread takes longer than a little work does. `effort` is 1 for forward.
  TorchPool sized_for(const Call& call, int effort) const {
    constexpr double kWorkPerThread = 1 << 17;  // multiply-adds
    // Queries cost a whole vector of them, except in decoding. Setting up costs as much as 8 keys.
    const int64_t rows = call.max_q_len * call.group;
    const double queries = std::max<int64_t>(rows, rows <= 4 && effort == 1 ? 4 : 16);
    const double scores = double(call.batch * call.kv_heads) * queries * (call.longest_kv + 8);
    TorchPool pool = *this;
    const double work = effort * scores * (call.head_dim + call.v_head_dim);
    pool.threads = std::min<double>(threads, 1 + work / kWorkPerThread);
    return pool;
  }

 private:
  static int torch_threads() {
    uint32_t count = 1;
    TorchAbi::get().threads(&count);
    return count;
  }

  struct Queue {
    int64_t tasks;
    size_t scratch_bytes;
    Task task;
    const void* job;
    std::atomic<int64_t> next{0};
  };

  // torch splits a range evenly, but tasks are uneven, so each thread draws from one counter.
  static void run_tasks(const Pool& pool, int64_t tasks, size_t bytes, Task task, const void* job) {
    Queue queue{tasks, bytes, task, job};
    const auto drain = [](int64_t, int64_t, void* context) {
      Queue& queue = *static_cast<Queue*>(context);
      [[maybe_unused]] const FlushToZero flushing;
      char* scratch = thread_scratch(queue.scratch_bytes);
      for (int64_t index; (index = queue.next++) < queue.tasks;)
        queue.task(queue.job, index, scratch);
    };
    const int64_t workers = std::min<int64_t>(pool.threads, tasks);
    if (TorchAbi::get().parallel_for(0, workers, 1, drain, &queue) != 0) {
      throw std::runtime_error("attnfuse's CPU kernel could not allocate its scratch memory");
    }
  }

  // Kept between calls: faulting in fresh pages would cost more than a small call does.
  static char* thread_scratch(size_t bytes) {
    struct alignas(64) Line {
      char bytes[64];
    };
    thread_local std::unique_ptr<Line[]> lines;
    thread_local size_t capacity = 0;
    if (bytes > capacity) {
      lines = std::make_unique<Line[]>((bytes + sizeof(Line) - 1) / sizeof(Line));
      capacity = bytes;
    }
    return reinterpret_cast<char*>(lines.get());
  }
};

}  // namespace attnfuse
