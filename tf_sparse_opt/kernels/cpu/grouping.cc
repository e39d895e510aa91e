#include "tf_sparse_opt/kernels/cpu/grouping.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/simd.h"

namespace tso {
namespace {

// A random salt for the hash, drawn on first use, so that no set of ids collides in every process.
// No result depends on it, so threads may race to draw it, and there is no lock for a forked child
// to inherit.
uint64_t Salt() {
  static std::atomic<uint64_t> salt{0};
  if (salt == 0) salt = uint64_t{std::random_device()()} << 32 | std::random_device()();
  return salt;
}

// Numbers the distinct indices in order of first appearance. Returns how many there are.
// `ids` has room for one more element at each end.
template <class Index>
int32_t Number(const Index* indices, int32_t count, int64_t* ids, int32_t* group_of) {
  const size_t places = size_t{4} * count;
  std::vector<int32_t> table(places);  // A group's number plus one; zero is free.
  const uint64_t salt = Salt();
  int32_t groups = 0;
  for (int32_t i = 0; i < count; ++i) {
    const int64_t id = indices[i];
    const uint64_t mixed = (id ^ salt) * 0x9e3779b97f4a7c15;
    const uint64_t hash = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    size_t at = static_cast<unsigned __int128>(hash) * places >> 64;
    // Whether an id is new cannot be predicted, so nothing branches on it: a free place matches.
    ids[-1] = ids[groups] = id;
    while (ids[table[at] - 1] != id) at = at + 1 == places ? 0 : at + 1;
    const int32_t is_new = table[at] == 0;
    groups += is_new;
    table[at] += groups & -is_new;
    group_of[i] = table[at] - 1;
  }
  return groups;
}

// Renumbers the groups so that their ids ascend.
void SortGroups(int32_t groups, int32_t count, int64_t* ids, int32_t* group_of) {
  std::vector<std::pair<int64_t, int32_t>> sorted(groups);
  for (int32_t u = 0; u < groups; ++u) sorted[u] = {ids[u], u};
  std::sort(sorted.begin(), sorted.end());
  std::vector<int32_t> rank(groups);
  for (int32_t u = 0; u < groups; ++u) {
    ids[u] = sorted[u].first;
    rank[sorted[u].second] = u;
  }
  for (int32_t i = 0; i < count; ++i) group_of[i] = rank[group_of[i]];
}

}  // namespace

template <class Index>
Grouping::Grouping(const Index* indices, int32_t count)
    : count_(count),
      padded_ids_(new int64_t[int64_t{count} + 2]),
      group_of_(new int32_t[count]),
      groups_(Number(indices, count, ids(), group_of_.get())) {}

template Grouping::Grouping(const int32_t*, int32_t);
template Grouping::Grouping(const int64_t*, int32_t);

std::optional<int64_t> FirstOutOfRange(const int64_t* ids, int64_t count, int64_t limit) {
  const auto is_outside = [limit](int64_t id) { return (id < 0) | (id >= limit); };
  const bool any = Vectorised([=] {
    int64_t faults = 0;
    for (int64_t i = 0; i < count; ++i) faults |= is_outside(ids[i]);
    return faults != 0;
  });
  return any ? std::optional(*std::find_if(ids, ids + count, is_outside)) : std::nullopt;
}

void Grouping::Sort() { SortGroups(groups_, count_, ids(), group_of_.get()); }

void Grouping::Write(int64_t* ids, int32_t* starts, int32_t* order) const {
  const int32_t count = count_;  // A member would be read again after each store.
  std::copy_n(this->ids(), groups_, ids);
  std::fill_n(starts, groups_ + 1, 0);
  for (int32_t i = 0; i < count; ++i) ++starts[group_of_[i]];
  std::partial_sum(starts, starts + groups_ + 1, starts);
  for (int32_t i = count; i-- > 0;) order[--starts[group_of_[i]]] = i;
}

bool IsGrouping(const Gradient& g, int64_t limit) {
  return Vectorised([&g, limit] {
    int64_t faults = (g.starts[0] != 0) | (g.starts[g.groups] != g.entries);
    for (int64_t u = 0; u < g.groups; ++u) faults |= (g.ids[u] < 0) | (g.ids[u] >= limit);
    for (int64_t u = 0; u < g.groups; ++u) faults |= g.starts[u] >= g.starts[u + 1];
    for (int64_t k = 0; k < g.entries; ++k) faults |= (g.order[k] < 0) | (g.order[k] >= g.sources);
    return faults == 0 && (g.layout == Layout::kRows || std::is_sorted(g.ids, g.ids + g.groups));
  });
}

}  // namespace tso
