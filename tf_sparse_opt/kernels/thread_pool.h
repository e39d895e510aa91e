// The threads of the kernels. TensorFlow's C API does not lend its own.
#pragma once

#include <cstdint>
#include <functional>

namespace tso {

constexpr int kMostThreads = 1024;

// Calls `task(i)` for each i in [0, count) on at most `threads` threads, the caller among them.
// Zero threads means one for each core that the process may use. `task` must not throw.
void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace tso
