// Reads the rows at many ids, as they would be after their pending steps. It writes to no table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"

namespace tso {

// Writes to `to` the weights that a row would have after its pending steps.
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
    end_ = end;
    for (int64_t i = begin - kStampsAhead; i < begin; ++i) LookAhead(i, begin);
  }

  // The row is valid until the next call.
  const T* operator()(int64_t entry, int64_t width) {
    LookAhead(entry, entry);
    const int64_t id = ids_[entry];
    if (!is_behind_[entry % kStampsAhead]) return static_cast<const T*>(rows_.weights) + id * width;
    const size_t place = (id * 0x9e3779b97f4a7c15 >> 40) & (cached_ids_.size() - 1);
    T* const row = cache_.get() + place * width;
    if (cached_ids_[place] != id) ReadCaughtUp(rows_, cached_ids_[place] = id, row);
    return row;
  }

 private:
  static constexpr int64_t kStampsAhead = 64, kCacheBytes = 1 << 16;

  static size_t CacheSize(int64_t count, int64_t width) {
    int64_t size = 1;
    while (size < count && 2 * size * std::max<int64_t>(width * sizeof(T), 64) <= kCacheBytes) {
      size *= 2;
    }
    return size;
  }

  // Fetches the stamp of a far entry, and what a nearer one needs by its stamp.
  void LookAhead(int64_t entry, int64_t begin) {
    if (entry + kStampsAhead < end_) __builtin_prefetch(rows_.stamps + ids_[entry + kStampsAhead]);
    entry += rows_ahead_;
    if (entry < begin || entry >= end_) return;
    const int64_t id = ids_[entry], width = rows_.width;
    const float stamp = rows_.stamps[id];
    const auto& factors = *reinterpret_cast<const idle::Factors<T>*>(rows_.FactorsOf(stamp));
    const bool moves = int{factors.Pulls()} & !idle::IsAtRest(stamp);
    is_behind_[entry % kStampsAhead] = moves | (rows_.dtype != kDtype<T>) | (factors.w_kept != 1);
    rows_.PrefetchWeights(id);
    if (!moves) return;
    if (rows_.m != nullptr) Prefetch(rows_.m + id * width, width * sizeof(T));
    if (rows_.v != nullptr) Prefetch(rows_.v + id * width, width * sizeof(T));
    if (rows_.row_v != nullptr) Prefetch(rows_.row_v + id, sizeof(T));
  }

  const IdleRows<T> rows_;
  const int64_t* const ids_;
  const int64_t rows_ahead_ = std::clamp<int64_t>(512 / std::max<int64_t>(rows_.width, 1), 8, 24);
  std::vector<int64_t> cached_ids_;
  const std::unique_ptr<T[]> cache_;
  int64_t end_ = 0;
  bool is_behind_[kStampsAhead];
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
