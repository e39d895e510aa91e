// Groups many ids by a radix sort, on all threads.
#pragma once

#include <cstdint>
#include <functional>

namespace tso {

// Where to write the distinct ids and the start of each, as `Grouping::Write` does.
struct GroupArrays {
  int64_t* ids;
  int32_t* starts;
};

// The ids lie in [0, limit), and come out in ascending order. `order` gets each entry's label, or
// without `labels` its place; entries of one id keep their order. So the result does not depend on
// the number of threads. `allocate` is called once, with the number of groups.
void SortIntoGroups(const int64_t* ids, const int32_t* labels, int32_t count, int64_t limit,
                    int32_t* order, const std::function<GroupArrays(int32_t)>& allocate,
                    int threads);

}  // namespace tso
