// Applies to some rows the idle steps that they have missed, with a functor of math/idle_rules.h.
#pragma once

#include <cstdint>
#include <string>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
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
  Dtype dtype = kDtype<T>;
  void* weights;  // The table or, if `gathered`, a row for each id.
  bool gathered;
  // A row for each id: of `dtype` if `gathered`, else of T. Null to catch the table up in place.
  void* output;
  float stamp;            // What rows caught up in place are stamped with.
  uint32_t rounding_key;  // For 16-bit rows caught up in place.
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
