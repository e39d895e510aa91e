// Runs the tasks of many variables on one set of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

namespace tso {

// Fewer elements than this are not worth waking another thread.
constexpr int64_t kTaskElements = 1 << 16;

// Where a task's share of `all` begins.
inline int64_t ShareOf(int64_t all, int64_t task, int64_t tasks) {
  return static_cast<__int128>(all) * task / tasks;
}

struct Work {
  int64_t tasks;
  int64_t elements;  // About how many the tasks visit in all.
  // Runs one task, and must not throw. `scratch` is the thread's own buffer of `scratch_bytes`.
  std::function<void(int64_t task, void* scratch)> run;
  int64_t scratch_bytes = 0;
};

// The work of `visit(begin, end)` on `count` rows of that width.
template <class Visit>
Work ByRows(int64_t count, int64_t width, const Visit& visit) {
  const int64_t elements = std::max<int64_t>(width, 32), share = 1 + kTaskElements / 2 / elements;
  return {(count + share - 1) / share, count * elements,
          [=](int64_t task, void*) { visit(task * share, std::min(count, (task + 1) * share)); }};
}

inline void Run(const std::vector<Work>& works, int threads) {
  std::vector<int64_t> starts = {0};
  int64_t elements = 0, room = 0;
  for (const Work& work : works) {
    starts.push_back(starts.back() + work.tasks);
    elements += work.elements, room = std::max(room, work.scratch_bytes / 8 + 1);
  }
  const int workers = Workers(std::min(starts.back(), 1 + elements / kTaskElements), threads);
  const std::unique_ptr<double[]> scratch(new double[room * workers]);
  ParallelFor(starts.back(), workers, [&](int64_t task, int worker) {
    const size_t i = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    works[i].run(task - starts[i], scratch.get() + room * worker);
  });
}

}  // namespace tso
