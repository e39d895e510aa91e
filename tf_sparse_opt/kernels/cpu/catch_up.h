// Applies to some rows the idle steps that they have missed, with a functor of math/idle_rules.h.
#pragma once

#include <cstdint>
#include <string>

#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

// T is float or double.
template <class T>
struct IdleRows {
  const int64_t* ids;
  int64_t width;
  const T* factors;  // One set for each history.
  float* stamps;     // The history of each row of the table. If null, each id has its own.
  T* slots[kMaxSlots];
  T* weights;       // The table or, with `stored`, one row of output for each id.
  const T* stored;  // Gathered rows, which leave the table as it is. Null to work in place.
  float stamp;      // What rows caught up in place are stamped with.
};

template <class T>
struct CompiledIdleRule {
  int slots = 0, factors = 0;
  void (*catch_up)(const IdleRows<T>&, int64_t begin, int64_t end) = nullptr;
};

// The closed form of that name; its `catch_up` is null if there is none.
template <class T>
CompiledIdleRule<T> FindIdleRule(const std::string& name);

// Whether the first `count` ids lie in a table of `table_rows`, with stamps below `histories`.
template <class T>
bool AreInRange(const IdleRows<T>& rows, int64_t count, int64_t table_rows, int64_t histories) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = rows.ids[i];
    if (id < 0 || id >= table_rows) return false;
    if (rows.stamps != nullptr && !(rows.stamps[id] >= 0 && rows.stamps[id] < histories))
      return false;
  }
  return true;
}

// Catches up the first `count` ids, which must be distinct to work in place.
template <class T>
void CatchUp(const CompiledIdleRule<T>& rule, const IdleRows<T>& rows, int64_t count, int threads);

}  // namespace tso
