// The kernels of a pooled lookup: the sums of bags, and the gradient of the ids' weights.
#pragma once

#include "tf_sparse_opt/kernels/cuda/table.h"

namespace tso::cuda {

// kLength is that of each bag, where there are no `splits`. kMasked is an id that is left out.
enum Size { kIds, kBags, kLength, kFirstRow, kRows, kMasked };

// Bags of ids, and their table. Its slots are m and v, and the row's slot is the row's v.
template <class Table, class Team = typename Table::Team>
struct Bags {
  Table table;
  int64_t* sizes;  // By the indices of `Size`.
  int64_t* ids;    // A 0 below kFirstRow is masked too. Any other that is no row gives NaN.
  int64_t* splits;
  int64_t*
      lengths;  // The rows of the stamps, m, v and the row's v. One that is not in use has one.

  void DropUnusedState() {
    if (lengths == nullptr) return;
    const auto in_use = [&](int i) {
      return lengths[0] == sizes[kRows] && lengths[i] == sizes[kRows];
    };
    if (!in_use(0)) table.stamps = nullptr;
    if (!in_use(1)) table.slots[0] = nullptr;
    if (!in_use(2)) table.slots[1] = nullptr;
    if (!in_use(3)) table.row_slot = nullptr;
  }

  // Calls `visit(bag, begin, end)`. Whatever `splits` holds, the range lies within the ids.
  template <class Visit>
  void ForEachBag(const Visit& visit) const {
    const auto start = [&](uint32_t bag) -> uint32_t {
      const int64_t entry = splits != nullptr ? splits[bag] : bag * sizes[kLength];
      return std::min(std::max(entry, int64_t{0}), sizes[kIds]);
    };
    Team::ForEachTask(sizes[kBags], [&](uint32_t bag) { visit(bag, start(bag), start(bag + 1)); });
  }

  // Calls `visit(entry, part)` with a vector of the current row of each entry that has one.
  template <int kAtOnce, class Visit>
  void ForEachRow(uint32_t begin, uint32_t end, int column, const Visit& visit) const {
    struct Item {
      uint32_t entry;
      bool exists;
      typename Table::Row row;
      typename Table::Parts parts;
    };
    const auto load = [&](uint32_t entry) -> Item {
      const bool exists = ids[entry] >= sizes[kFirstRow] && ids[entry] < sizes[kRows];
      const int64_t id = exists ? ids[entry] : 0;
      return {entry, exists, table.Open(id), table.Load(id, column)};
    };
    InBatches<kAtOnce>(begin, end, load, [&](Item& item) {
      if (item.exists) {
        table.CatchUp(table.PendingFor(item.row), item.parts);
      } else {
        if (ids[item.entry] == 0 || ids[item.entry] == sizes[kMasked]) return;
        Team::ForEachElement([&](int i) { item.parts.w.at[i] = BitCast<float>(0x7fc00000); });
      }
      visit(item.entry, item.parts.w);
    });
  }
};

// `kBatch` rows of a bag are loaded at a time.
template <class Table, int kBatch, class Team = typename Table::Team>
struct Pool : Bags<Table> {
  typename Team::T* weights;
  typename Team::T* sums;

  void Run() {
    this->DropUnusedState();
    this->ForEachBag([&](uint32_t bag, uint32_t begin, uint32_t end) {
      Team::ForEachColumn([&](int column) {
        typename Team::Part sum{};
        this->template ForEachRow<kBatch>(begin, end, column, [&](uint32_t entry, const auto& row) {
          const typename Team::T weight = weights != nullptr ? weights[entry] : 1;
          Team::ForEachElement([&](int i) { sum.at[i] += weight * row.at[i]; });
        });
        Team::At(sums, bag, column) = sum;
      });
    });
  }
};

// The product of each entry's row with the gradient of its bag.
template <class Table, class Team = typename Table::Team>
struct PoolDots : Bags<Table> {
  typename Team::T* gradient;
  int32_t* picks;  // The bag of each entry.
  typename Team::T* dots;

  void Run() {
    this->DropUnusedState();
    Team::ForEachTask(this->sizes[kIds], [&](uint32_t entry) {
      typename Team::T dot = 0;
      const uint32_t end = entry + (picks[entry] < this->sizes[kBags]);
      Team::ForEachColumn([&](int column) {
        this->template ForEachRow<1>(entry, end, column, [&](uint32_t, const auto& row) {
          const auto g = Team::Load(gradient, picks[entry], column);
          Team::ForEachElement([&](int i) { dot += g.at[i] * row.at[i]; });
        });
      });
      dot = Team::Sum(dot);
      if (Team::Leads()) dots[entry] = dot;
    });
  }
};

}  // namespace tso::cuda
