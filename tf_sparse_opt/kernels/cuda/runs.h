// A gradient whose entries are sorted by row. The entries of one row are a run.
//
// One team sums a run, so that no sum needs atomics. So that a long run does not hold up the step,
// many teams first sum the spans of kFan and of kFan * kFan entries that lie within one.
#pragma once

#include "tf_sparse_opt/kernels/cuda/team.h"

namespace tso::cuda {

// The sorted gradient. A task consists of the runs that begin within a range of `kTask` entries.
template <class TeamOfRow, class Value, uint32_t kFan, uint32_t kTask>
struct Runs {
  using Team = TeamOfRow;
  using T = typename Team::T;
  using Part = typename Team::Part;
  static constexpr uint32_t kShortSpan = kFan, kLongSpan = kFan * kFan;

  int64_t* sizes;  // The number of entries, and the number of the table's rows.
  uint32_t* keys;  // Rising. An entry whose key is no row of the table is left out.
  int32_t* picks;  // An entry is this row of `values`, times its entry of `scales` if there is one.
  Value* values;
  T* scales;
  T* spans;  // A row for each short span, then one for each long span.

  uint32_t Entries() const { return sizes[0]; }
  bool IsRow(uint32_t key) const { return key < static_cast<uint32_t>(sizes[1]); }

  template <class Visit>
  void ForEachTask(const Visit& visit) const {
    Team::ForEachTask((Entries() + kTask - 1) / kTask, visit);
  }

  // Calls `visit(row, begin, end)` for each run of the task.
  template <class Visit>
  void ForEachRun(uint32_t task, const Visit& visit) const {
    uint32_t begin = task * kTask;
    const uint32_t limit = std::min(begin + kTask, Entries());
    if (begin > 0) {
      const uint32_t earlier = keys[begin - 1];
      if (keys[limit - 1] == earlier) return;
      while (keys[begin] == earlier) ++begin;
    }
    while (begin < limit && IsRow(keys[begin])) {
      const uint32_t end = EndOfRun(begin);
      visit(keys[begin], begin, end);
      begin = end;
    }
  }

  Part Sum(uint32_t begin, uint32_t end, int column) const {
    if (end - begin == 1) return Item<1>(begin, column);
    Part sum{};
    Add<1>(begin, end, column, sum);
    return sum;
  }

  // Writes the sum of a span, if it lies within a run. A long span adds up the sums of its short
  // spans, which must have been written before.
  template <uint32_t kSpan>
  void SumSpan(uint32_t begin) const {
    if (begin + kSpan > Entries() || keys[begin] != keys[begin + kSpan - 1]) return;
    if (!IsRow(keys[begin])) return;
    Team::ForEachColumn([&](int column) {
      Part sum{};
      AddEach<kSpan / kFan, 8>(begin, begin + kSpan, column, sum);
      Team::At(spans, RowOfSpan<kSpan>(begin / kSpan), column) = sum;
    });
  }

 private:
  // Most runs are short, so the search starts near and doubles its stride.
  uint32_t EndOfRun(uint32_t inside) const {
    const uint32_t key = keys[inside];
    const auto holds = [&](uint32_t entry) { return entry < Entries() && keys[entry] == key; };
    uint32_t stride = 1;
    for (; holds(inside + stride); stride *= 2) inside += stride;
    while (stride /= 2) inside += holds(inside + stride) ? stride : 0;
    return inside + 1;
  }

  template <uint32_t kSpan>
  uint32_t RowOfSpan(uint32_t span) const {
    return kSpan == kLongSpan ? Entries() / kShortSpan + span : span;
  }

  template <uint32_t kSpan>
  Part Item(uint32_t item, int column) const {
    if constexpr (kSpan > 1) return Team::Load(spans, RowOfSpan<kSpan>(item), column);
    Part part = Team::Load(values, picks[item], column);
    if (scales != nullptr) Team::ForEachElement([&](int i) { part.at[i] *= scales[item]; });
    return part;
  }

  template <uint32_t kSpan, int kBatch = 4>
  void AddEach(uint32_t begin, uint32_t end, int column, Part& sum) const {
    InBatches<kBatch>(
        begin / kSpan, end / kSpan, [&](uint32_t item) { return Item<kSpan>(item, column); },
        [&](const Part& part) { Team::ForEachElement([&](int i) { sum.at[i] += part.at[i]; }); });
  }

  // Adds a range whose ends are multiples of kSpan, in the longest spans that fit.
  template <uint32_t kSpan>
  void Add(uint32_t begin, uint32_t end, int column, Part& sum) const {
    if constexpr (kSpan < kLongSpan) {
      constexpr uint32_t kLonger = kSpan * kFan;
      const uint32_t first = (begin + kLonger - 1) / kLonger * kLonger;
      const uint32_t last = end / kLonger * kLonger;
      if (first < last) {
        AddEach<kSpan>(begin, first, column, sum);
        Add<kLonger>(first, last, column, sum);
        begin = last;
      }
    }
    AddEach<kSpan>(begin, end, column, sum);
  }
};

// The kernel that writes `spans`. A block takes a long span at a time.
template <class Gradient>
struct SumSpans {
  using Team = typename Gradient::Team;
  static constexpr uint32_t kShort = Gradient::kShortSpan, kLong = Gradient::kLongSpan;

  Gradient gradient;

  void Run() const {
    const uint32_t entries = gradient.Entries();
    for (uint32_t begin = blockIdx.x * kLong; begin < entries; begin += gridDim.x * kLong) {
      for (uint32_t at = Team::InBlock() * kShort; at < kLong; at += Team::PerBlock() * kShort) {
        gradient.template SumSpan<kShort>(begin + at);
      }
      __syncthreads();
      if (Team::InBlock() == 0) gradient.template SumSpan<kLong>(begin);
    }
  }
};

}  // namespace tso::cuda
