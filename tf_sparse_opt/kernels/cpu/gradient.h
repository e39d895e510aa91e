// A gradient as the row loop sees it: lines of the variable, each read in tiles, duplicates summed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/cpu/work.h"

namespace tso {

// The most elements handled at once: the buffers of one tile stay in the first-level cache.
constexpr int kTile = 512;

// Which elements a step visits. The "all" layouts add the idle ones, with a zero gradient.
enum class Layout { kDense, kRows, kAllRows, kColumns, kAllColumns };

// One row of the variable; for kColumns, only its touched columns.
struct Line {
  int64_t row, offset, length;
  int32_t first, last;  // For rows: the range of `order` that holds this row's entries.
};

struct Gradient {
  Layout layout;
  Dtype dtype;
  void* values;
  int64_t rows, width, elements;  // The variable's sizes. The last dense row may be short.
  // The three arrays that `Groups::Write` fills, and their sizes.
  const int64_t* ids;
  const int32_t *starts, *order;
  int64_t groups, entries;
  // For a gradient of bags, `order` picks among fewer rows of values than there are entries. Each
  // is then multiplied by its entry of `scales`, which has the arithmetic's type or is null.
  int64_t sources;
  const void* scales;

  // Tasks are cut by the amount of work alone, so no sum depends on the number of threads.
  int64_t Tasks() const {
    return std::min(layout == Layout::kRows ? groups : rows, 1 + Effort() / kTaskElements);
  }

  // An estimate of the step's work on this gradient, as a number of elements.
  int64_t Effort() const {
    constexpr int64_t kNarrowestLine = 32;
    const int64_t length = std::max(layout == Layout::kColumns ? groups : width, kNarrowestLine);
    return (layout == Layout::kRows ? Cost(groups) / 2 : rows) * length;
  }

  // The first line of a task. Rows with many duplicates get tasks with fewer rows.
  int64_t FirstLine(int64_t task, int64_t tasks) const {
    if (layout != Layout::kRows) return rows / tasks * task + std::min(task, rows % tasks);
    const int64_t target = ShareOf(Cost(groups), task, tasks);
    const auto before = [&](const int32_t& start) { return Cost(&start - starts) < target; };
    return std::partition_point(starts, starts + groups, before) - starts;
  }

  // Calls `visit(line)` for lines [begin, end), and `prefetch(row)` well before a scattered row.
  template <class Visit, class Ahead>
  void ForEachLine(int64_t begin, int64_t end, const Ahead& prefetch, const Visit& visit) const {
    int64_t u = layout == Layout::kAllRows ? FirstGroupFrom(begin) : groups;
    if (layout == Layout::kRows) {
      for (int64_t i = begin; i < std::min(begin + kRowsAhead, end); ++i) prefetch(ids[i]);
    }
    for (int64_t i = begin; i < end; ++i) {
      Line line{i, i * width, std::min(width, elements - i * width), 0, 0};
      if (layout == Layout::kRows) {
        if (i + kRowsAhead < end) prefetch(ids[i + kRowsAhead]);
        line = {ids[i], ids[i] * width, width, starts[i], starts[i + 1]};
      } else if (layout == Layout::kColumns) {
        line.length = groups;
      } else if (u < groups && ids[u] == i) {
        line.first = starts[u];
        line.last = starts[++u];
      }
      visit(line);
    }
  }

  bool IsByColumns() const { return layout == Layout::kColumns || layout == Layout::kAllColumns; }

  // The summed gradient of `size` elements of a line, in place or in `buffer`. Not by columns.
  template <class T>
  const T* Load(const Line& line, int64_t begin, int size, T* buffer) const {
    return WithType<T>(dtype, values, [&](const auto* typed) -> const T* {
      if (layout == Layout::kDense) return Convert(typed + line.offset + begin, size, buffer);
      return SumRows(typed + begin, line, size, buffer);
    });
  }

  template <class V, class T>
  const T* SumRows(const V* from, const Line& line, int size, T* __restrict buffer) const {
    const auto entry_of = [&](int64_t k, int64_t size) {
      if (k + kEntriesAhead < entries) {
        Prefetch(from + order[k + kEntriesAhead] * width, size * sizeof(V));
      }
      return from + order[k] * width;
    };
    const auto entry = [&](int64_t k) { return entry_of(k, size); };
    if (line.first == line.last) return std::fill_n(buffer, size, T(0)) - size;
    const V* head = entry(line.first);
    if (const T* scale = static_cast<const T*>(scales)) {
      for (int i = 0; i < size; ++i) buffer[i] = scale[line.first] * static_cast<T>(head[i]);
      for (int32_t k = line.first + 1; k < line.last; ++k) {
        const V* next = entry(k);
        for (int i = 0; i < size; ++i) buffer[i] += scale[k] * static_cast<T>(next[i]);
      }
      return buffer;
    }
    if (line.last == line.first + 1) return Convert(head, size, buffer);
    const auto sum_into = [&](int64_t size, T* __restrict sum) {
      for (int i = 0; i < size; ++i) sum[i] = static_cast<T>(head[i]);
      for (int32_t k = line.first + 1; k < line.last; ++k) {
        const V* next = entry_of(k, size);
#pragma omp simd
        for (int i = 0; i < size; ++i) sum[i] += static_cast<T>(next[i]);
      }
    };
    const auto sum_at = [&](auto size) {
      T sum[size.value];
      sum_into(size, sum);
      for (int i = 0; i < size; ++i) buffer[i] = sum[i];
    };
    if (!AtUsualWidth<V>(size, sum_at)) sum_into(size, buffer);
    return buffer;
  }

 private:
  static constexpr int64_t kRowsAhead = 8, kEntriesAhead = 16;

  int64_t Cost(int64_t group) const { return starts[group] + 3 * group; }
  int64_t FirstGroupFrom(int64_t id) const { return std::lower_bound(ids, ids + groups, id) - ids; }

  template <class V, class T>
  static const T* Convert(const V* from, int size, T* buffer) {
    if constexpr (std::is_same_v<V, T>) return from;
    for (int i = 0; i < size; ++i) buffer[i] = static_cast<T>(from[i]);
    return buffer;
  }
};

}  // namespace tso
