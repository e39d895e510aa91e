// Applies to some rows the idle steps that they have missed, with a functor of math/idle_rules.h.
#pragma once

#include <cstdint>
#include <string>

#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

// T is float or double.
template <class T>
struct IdleRows {
  const int64_t* ids;  // In range.
  int64_t count, width;
  const T* factors;  // One set for each history.
  int64_t histories;
  float* stamps;  // The history of each row of the table. If null, each id has its own.
  T* slots[kMaxSlots];
  T* row_slot;  // May be null.
  T* weights;   // The table or, with `stored`, one row of output for each id.
  // Rows that are read and left as they are: one for each id, or the table. Null to work in place.
  const T* stored;
  bool stored_is_table;
  float stamp;  // What rows caught up in place are stamped with.
};

template <class T>
struct CompiledIdleRule {
  int slots = 0, factors = 0;
  void (*catch_up)(const IdleRows<T>&, int64_t begin, int64_t end) = nullptr;
};

// The closed form of that name; its `catch_up` is null if there is none.
template <class T>
CompiledIdleRule<T> FindIdleRule(const std::string& name);

// Catches up all the ids, which must be distinct to work in place.
template <class T>
void CatchUp(const CompiledIdleRule<T>& rule, const IdleRows<T>& rows, int threads);

}  // namespace tso
