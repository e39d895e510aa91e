#include "tf_sparse_opt/kernels/cpu/parted_grouping.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <numeric>
#include <utility>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

namespace tso {
namespace {

constexpr int kMostBits = 8;
constexpr int64_t kPartIds = 2048, kChunkIds = 1 << 15;
// Fewer ids than this are not worth waking a thread for.
constexpr int64_t kFewIds = 8192;

}  // namespace

PartedGrouping::PartedGrouping(const int64_t* ids, int32_t count, bool sorted, int32_t* order,
                               int threads)
    : ids_(new int64_t[count]) {
  int bits = 0;
  while (!sorted && bits < kMostBits && count > kPartIds << bits) ++bits;
  if (count < kFewIds) threads = 1;
  const int parts = 1 << bits;
  starts_.reset(new int32_t[int64_t{count} + parts]);
  first_group_.assign(parts + 1, 0);
  const std::unique_ptr<int32_t[]> entries(new int32_t[count]);
  Deal(ids, count, bits, entries.get(), threads);

  std::atomic<bool> out_of_memory{false};
  ParallelFor(parts, threads, [&](int64_t part, int) {
    const int32_t first = first_entry_[part], size = first_entry_[part + 1] - first;
    try {
      Grouping grouping(ids_.get() + first, size);
      if (sorted) grouping.Sort();
      grouping.Write(ids_.get() + first, starts_.get() + first + part, order + first);
      first_group_[part + 1] = grouping.groups();
    } catch (const std::exception&) {
      out_of_memory = true;
      return;
    }
    for (int32_t k = first; k < first + size; ++k) order[k] = entries[first + order[k]];
  });
  if (out_of_memory) throw std::bad_alloc();
  std::partial_sum(first_group_.begin(), first_group_.end(), first_group_.begin());
}

// A stable counting sort by part, into `ids_` and `entries`.
void PartedGrouping::Deal(const int64_t* ids, int32_t count, int bits, int32_t* entries,
                          int threads) {
  const int64_t parts = 1 << bits, chunks = (count + kChunkIds - 1) / kChunkIds;
  const auto part_of = [bits](uint64_t id) { return id * 0xc2b2ae3d27d4eb4f >> 56 >> (8 - bits); };
  std::vector<int32_t> places(chunks * parts);
  const auto for_each_id = [&](const auto& visit) {
    ParallelFor(chunks, threads, [&](int64_t chunk, int) {
      int32_t next[1 << kMostBits];
      std::copy_n(&places[chunk * parts], parts, next);
      const int64_t end = std::min<int64_t>(count, (chunk + 1) * kChunkIds);
      for (int64_t i = chunk * kChunkIds; i < end; ++i) visit(i, next[part_of(ids[i])]++);
      std::copy_n(next, parts, &places[chunk * parts]);
    });
  };

  for_each_id([](int64_t, int32_t) {});
  first_entry_.assign(parts + 1, count);
  int32_t total = 0;
  for (int64_t part = 0; part < parts; ++part) {
    first_entry_[part] = total;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int32_t size = std::exchange(places[chunk * parts + part], total);
      total += size;
    }
  }
  for_each_id([ids, entries, dealt = ids_.get()](int64_t i, int32_t place) {
    dealt[place] = ids[i], entries[place] = i;
  });
}

void PartedGrouping::Write(int64_t* ids, int32_t* starts) const {
  for (size_t part = 0; part + 1 < first_entry_.size(); ++part) {
    const int32_t first = first_entry_[part], before = first_group_[part];
    const int32_t groups = first_group_[part + 1] - before;
    const int32_t* own = starts_.get() + first + part;
    std::copy_n(ids_.get() + first, groups, ids + before);
    for (int32_t u = 0; u < groups; ++u) starts[before + u] = first + own[u];
  }
  starts[groups()] = first_entry_.back();
}

}  // namespace tso
