// Applies to rows the idle steps that they have missed, with a functor of math/idle_rules.h.
#pragma once

#include <cstdint>
#include <string>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/math/functor.h"
#include "tf_sparse_opt/kernels/math/idle_rules.h"

namespace tso {

// A table and its pending steps. T is the type of the arithmetic.
template <class T>
struct IdleRows {
  static constexpr int kFactors = sizeof(idle::Factors<T>) / sizeof(T);

  Dtype dtype = kDtype<T>;
  void* weights = nullptr;
  int64_t width = 0;
  float* stamps = nullptr;     // Null if no step can be pending.
  const T* factors = nullptr;  // One set for each history.
  int64_t histories = 0;
  // The slot in each role, or null. `slots` lists those that have a number for each element.
  T *m = nullptr, *v = nullptr, *row_v = nullptr, *u = nullptr, *mean = nullptr;
  T* slots[kMaxSlots] = {};
  int slot_count = 0;
  uint32_t rounding_key = 0;
  // Applies one set of factors to a row, in place.
  void (*move)(const IdleRows&, const T* factors, int64_t id) = nullptr;

  const T* FactorsOf(float stamp) const {
    return factors + idle::HistoryOf(stamp, histories) * kFactors;
  }
  void CatchUp(int64_t id, float stamp) const {
    move(*this, FactorsOf(stamps[id]), id);
    stamps[id] = stamp;
  }
  void PrefetchWeights(int64_t id) const {
    const int64_t bytes = width * (dtype == kDtype<T> ? sizeof(T) : 2);
    Prefetch(static_cast<const char*>(weights) + id * bytes, bytes);
  }
};

// The `move` of the closed form of that name; null if there is none.
template <class T>
decltype(IdleRows<T>::move) FindIdleRule(const std::string& name);

// Catches up distinct rows on this thread. They get `stamp`, and a mark if they are at rest.
template <class T>
void Settle(const IdleRows<T>& rows, const int64_t* ids, int64_t count, float stamp);

// Applies idle steps to distinct rows on this thread. Each row has a set of its own in `factors`.
template <class T>
void MoveEach(const IdleRows<T>& rows, const int64_t* ids, int64_t count, const T* factors);

}  // namespace tso
