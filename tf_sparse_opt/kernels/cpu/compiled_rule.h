// A rule of math/rules.h as loops.
#pragma once

#include <string>

#include "tf_sparse_opt/kernels/cpu/gradient.h"
#include "tf_sparse_opt/kernels/cpu/table.h"
#include "tf_sparse_opt/kernels/math/transform.h"

namespace tso {

template <class T>
struct CompiledRule {
  int slots = 0, coefficients = 0;
  void (*update)(const T* coefficients, const Transform<T>&, T* w, const T* g, T* const* slots,
                 int size) = nullptr;
  void (*update_plain_rows)(const T* coefficients, const Transform<T>&, const Gradient&,
                            const Table<T>&, int64_t begin, int64_t end) = nullptr;
  // Null unless the rule has a per-row slot. Writes the coefficients for one row to `out`.
  void (*begin_row)(const T* coefficients, T mean_square, T& slot, T* out) = nullptr;
};

// The rule of that name; its `update` is null if there is none.
template <class T>
CompiledRule<T> FindRule(const std::string& name);

}  // namespace tso
