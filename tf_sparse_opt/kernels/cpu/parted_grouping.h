// Groups many ids on all threads.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tso {

// A fixed hash deals the ids out to parts, each of which is grouped within the first-level cache.
// The parts depend on the ids alone, so the result is the same with any number of threads.
class PartedGrouping {
 public:
  // Writes `order` as `Grouping::Write` does. With `sorted`, the ids ascend, and there is one part.
  PartedGrouping(const int64_t* ids, int32_t count, bool sorted, int32_t* order, int threads);

  int32_t groups() const { return first_group_.back(); }

  // The arrays hold `groups()` and `groups() + 1` elements.
  void Write(int64_t* ids, int32_t* starts) const;

 private:
  void Deal(const int64_t* ids, int32_t count, int bits, int32_t* entries, int threads);

  // For each part, and one past the last: where its entries begin, and the groups before it.
  std::vector<int32_t> first_entry_, first_group_;
  // From each part's first entry on: its ids, and then its distinct ids and where they start.
  const std::unique_ptr<int64_t[]> ids_;
  std::unique_ptr<int32_t[]> starts_;
};

}  // namespace tso
