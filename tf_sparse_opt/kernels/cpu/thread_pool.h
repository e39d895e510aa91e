// The threads of the kernels. The framework that calls them does not lend its own.
// A forked child gets threads of its own.
#pragma once

#include <cstdint>
#include <functional>

namespace tso {

using Task = std::function<void(int64_t i, int worker)>;

constexpr int kMostThreads = 1024;

// Calls `task(i, worker)` for each i in [0, count) on at most `threads` threads, the caller among
// them. Zero threads means one for each core that the process may use. `task` must not throw.
void ParallelFor(int64_t count, int threads, const Task& task);

// The most threads that ParallelFor uses. Each has a `worker` number of its own, below this.
int Workers(int64_t count, int threads);

}  // namespace tso
