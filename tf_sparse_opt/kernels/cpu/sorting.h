// Groups many ids by a radix sort, on all threads.
#pragma once

#include <cstdint>
#include <memory>

#include "tf_sparse_opt/kernels/cpu/grouping.h"

namespace tso {

// Fewer ids than this are not worth another thread.
constexpr int64_t kChunkIds = 1 << 14;

// Groups ids that lie in [0, limit). They come out in ascending order. `order` gets each entry's
// label, or without `labels` its place; entries of one id keep their order. So the result does not
// depend on the number of threads.
std::unique_ptr<Groups> SortIntoGroups(const int64_t* ids, const int32_t* labels, int32_t count,
                                       int64_t limit, int threads);

}  // namespace tso
