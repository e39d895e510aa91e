// Reads a gradient of columns, one row at a time.
#pragma once

#include <algorithm>

#include "tf_sparse_opt/kernels/cpu/gradient.h"

namespace tso {

// Sums the duplicates in a gradient of columns. A row's entries come in any order. They are all
// summed in one go, because the variable would push them out of the cache if it were streaming
// past.
template <class T>
class ColumnSums {
 public:
  // `sums` has room for one number for each group.
  ColumnSums(const Gradient& gradient, T* sums) : gradient_(gradient), sums_(sums) {}

  // Returns the summed gradient of one tile, as `Gradient::Load` does for rows. The tiles of a line
  // must be asked for in order, from the first.
  const T* Load(const Line& line, int64_t begin, int size, T* buffer) {
    if (begin == 0) Start(line.row);
    if (gradient_.layout == Layout::kColumns) return sums_ + begin;
    std::fill_n(buffer, size, T(0));
    for (; next_ < gradient_.groups && gradient_.ids[next_] < begin + size; ++next_) {
      buffer[gradient_.ids[next_] - begin] = sums_[next_];
    }
    return buffer;
  }

 private:
  void Start(int64_t row) {
    const Gradient& g = gradient_;
    next_ = 0;
    WithType<T>(g.dtype, g.values, [&](const auto* values) {
      values += row * g.entries;
      const auto entry = [&](int64_t k) { return static_cast<T>(values[g.order[k]]); };
      if (g.groups == g.entries) {
        for (int64_t u = 0; u < g.groups; ++u) sums_[u] = entry(u);
        return;
      }
      for (int64_t u = 0; u < g.groups; ++u) {
        T sum = entry(g.starts[u]);
        for (int32_t k = g.starts[u] + 1; k < g.starts[u + 1]; ++k) sum += entry(k);
        sums_[u] = sum;
      }
    });
  }

  const Gradient& gradient_;
  T* const sums_;
  int64_t next_ = 0;
};

}  // namespace tso
