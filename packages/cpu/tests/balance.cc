// Plays the kernel's own tasks, in its own order, on any number of imagined threads.
//
//   balance THREADS BATCH HEADS KV_HEADS QUERIES KEYS CAUSAL
//
// It prints the share of the threads' time that forward and backward would keep busy. A task's time
// is its count of scores, plus the costs below. Memory and caches are not modelled.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "../csrc/backward/backward_job.h"
#include "../csrc/forward/forward_job.h"

using namespace attnfuse;

// Rounded up from profiles: starting and ending a query costs as much as so many keys, and adding
// to a key's gradient as much as so many queries.
constexpr double kKeysPerQuery = 32, kQueriesPerKey = 12;

class Threads {
 public:
  explicit Threads(int count) : free_at_(count) {}

  // `task(index, now)` returns when it ends.
  void run(const Batches& batches, auto task) {
    for (int64_t n = 0; n < batches.count(); ++n) {
      double& now = *std::ranges::min_element(free_at_);
      for (int64_t index = batches[n].begin; index < batches[n].end; ++index)
        now = task(index, now);
    }
  }
  double work(double time) { return busy_ += time, time; }
  double use() const { return busy_ / free_at_.size() / std::ranges::max(free_at_); }

 private:
  std::vector<double> free_at_;
  double busy_ = 0;
};

double scores_of(const TaskTiles& share, KeyRange block) {
  double scores = 0;
  for (int64_t t = 0; t < share.tiles; ++t) {
    scores += share.first_tile[t].keys_in(block).size() * share.first_tile[t].count;
  }
  return scores;
}

double setup_of(const TaskTiles& share) {
  return ((share.tiles - 1) * kTileWidth + share.first_tile[share.tiles - 1].count) * kKeysPerQuery;
}

double forward_use(const Call& call, const Pool& pool) {
  Shared<bool> wrote_nan(call.batch);
  const ForwardJob job(call, pool, wrote_nan, false);
  std::vector<QueryTile> tiles(job.work.tiles_per_task);
  Threads threads(pool.threads);
  threads.run(job.batches(pool), [&](int64_t index, double now) {
    const ForwardJob::Part part = job.part(index);
    const TaskTiles share = job.work.assign(job.place_of(part.task), tiles.data());
    return now + threads.work(setup_of(share) + scores_of(share, job.keys_of(part, share.keys)));
  });
  return threads.use();
}

double backward_use(const Call& call, const Pool& pool) {
  const Gradients gradients = {};
  const BackwardJob job(call, gradients, pool);
  std::vector<QueryTile> tiles(job.work.tiles_per_task);
  std::map<std::pair<int64_t, int64_t>, double> added_at;  // by KV head and block
  Threads threads(pool.threads);
  threads.run(job.batches(pool), [&](int64_t task, double now) {
    const Work::Place place = job.work.rank_by_rank(task);
    const TaskTiles share = job.work.assign(place, tiles.data());
    now += threads.work(setup_of(share));
    for (KeyRange block = share.block_from(share.keys.begin, share.keys); !block.empty();
         block = share.block_after(block, share.keys)) {
      double& turn = added_at[{place.head, block.begin / kBlockKeys}];
      now = std::max(now + threads.work(scores_of(share, block)), turn);
      turn = now += threads.work(block.size() * kQueriesPerKey);
    }
    return now;
  });
  return threads.use();
}

int main(int, char** words) {
  const auto number = [&](int n) -> int64_t { return std::atoi(words[n]); };
  const Pool pool = {int(number(1)), nullptr};
  const std::vector<Sequence> sequences(number(2), {0, number(5), 0, number(6)});
  Call call = {number(2), number(3), number(4), number(5), number(6), 64, 64};
  call.group = call.q_heads / call.kv_heads;
  call.sequences = sequences.data(), call.longest_kv = call.max_kv_len;
  call.left = kUnbounded, call.right = number(7) ? 0 : kUnbounded, call.bottom_right = true;
  call.reset_after = -1;
  std::printf("%.3f %.3f\n", forward_use(call, pool), backward_use(call, pool));
}
