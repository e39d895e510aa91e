// Reads the rows at many ids, as they would be after their pending steps. It writes to no table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"

namespace tso {

// Writes the weights of a row as they would be by now.
template <class T>
void ReadCaughtUp(const IdleRows<T>& rows, int64_t id, T* to);

// One thread's reader. A row that is up to date is read where it lies. Any other is caught up into
// a cache, from which its repeats are served.
template <class T>
class CurrentRows {
 public:
  CurrentRows(const IdleRows<T>& rows, const int64_t* ids, int64_t count)
      : rows_(rows),
        ids_(ids),
        cached_ids_(CacheSize(count, rows.width), -1),
        cache_(new T[cached_ids_.size() * rows.width + kCacheLine]) {}

  // The entries of [begin, end) are next. Each must be read, in ascending order.
  void Begin(int64_t begin, int64_t end) {
    window_end_ = begin, end_ = end;
    for (int64_t i = begin; i < std::min(begin + kRowsAhead, end); ++i)
      rows_.PrefetchWeights(ids_[i]);
  }

  // The row is valid until the next call.
  const T* operator()(int64_t entry, int64_t width) {
    if (entry == window_end_) FindRowsBehind(entry);
    if (entry + kRowsAhead < end_) rows_.PrefetchWeights(ids_[entry + kRowsAhead]);
    const int64_t id = ids_[entry];
    if (entry != behind_[next_].entry) return static_cast<const T*>(rows_.weights) + id * width;
    if (++next_ + kSlotsAhead <= count_) PrefetchSlots(behind_[next_ + kSlotsAhead - 1]);
    const size_t place = (id * 0x9e3779b97f4a7c15 >> 40) & (cached_ids_.size() - 1);
    T* const row = cache_.get() + place * width;
    if (cached_ids_[place] != id) ReadCaughtUp(rows_, cached_ids_[place] = id, row);
    return row;
  }

 private:
  static constexpr int64_t kWindow = 2048, kRowsAhead = 24, kSlotsAhead = 8, kCacheBytes = 1 << 16;

  struct Behind {
    int64_t entry;
    bool moves;
  };

  static size_t CacheSize(int64_t count, int64_t width) {
    int64_t size = 1;
    while (size < count && 2 * size * std::max<int64_t>(width * sizeof(T), 64) <= kCacheBytes) {
      size *= 2;
    }
    return size;
  }

  // Which rows are behind cannot be predicted, so nothing here branches on it.
  void FindRowsBehind(int64_t begin) {
    const int64_t end = window_end_ = std::min(begin + kWindow, end_);
    const bool is_16_bit = rows_.dtype != kDtype<T>;
    int64_t count = 0;
    for (int64_t i = begin; i < end; ++i) __builtin_prefetch(rows_.stamps + ids_[i]);
    for (int64_t i = begin; i < end; ++i) {
      const float stamp = rows_.stamps[ids_[i]];
      const auto factors = FromCoefficients<idle::Factors<T>>(rows_.FactorsOf(stamp));
      const bool moves = factors.Pulls() & !idle::IsAtRest(stamp);
      behind_[count] = {i, moves};
      count += moves | is_16_bit | (factors.w_kept != 1);
    }
    behind_[count].entry = -1;
    next_ = 0, count_ = count;
    for (int64_t i = 0; i < std::min(kSlotsAhead, count); ++i) PrefetchSlots(behind_[i]);
  }

  void PrefetchSlots(const Behind& row) const {
    if (!row.moves) return;
    const int64_t id = ids_[row.entry], width = rows_.width;
    if (rows_.m != nullptr) Prefetch(rows_.m + id * width, width * sizeof(T));
    if (rows_.v != nullptr) Prefetch(rows_.v + id * width, width * sizeof(T));
    if (rows_.row_v != nullptr) Prefetch(rows_.row_v + id, sizeof(T));
  }

  const IdleRows<T> rows_;
  const int64_t* const ids_;
  std::vector<int64_t> cached_ids_;
  const std::unique_ptr<T[]> cache_;
  int64_t window_end_ = 0, end_ = 0, next_ = 0, count_ = 0;
  Behind behind_[kWindow + 1];
};

// A reader for each thread; none if no step is pending.
template <class T>
std::vector<std::unique_ptr<CurrentRows<T>>> MakeReaders(int workers, const IdleRows<T>& rows,
                                                         const int64_t* ids, int64_t count) {
  std::vector<std::unique_ptr<CurrentRows<T>>> readers(rows.stamps != nullptr ? workers : 0);
  for (auto& reader : readers) reader.reset(new CurrentRows<T>(rows, ids, count));
  return readers;
}

}  // namespace tso
