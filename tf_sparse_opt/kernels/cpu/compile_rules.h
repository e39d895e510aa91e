// Turns the functors of math/rules.h into vectorised loops that are chosen by name.
//
// They take long to compile, so each type of arithmetic has a source file of its own.
#pragma once

#include <cstring>
#include <string>
#include <utility>

#include "tf_sparse_opt/kernels/cpu/compiled_rule.h"
#include "tf_sparse_opt/kernels/cpu/elements.h"
#include "tf_sparse_opt/kernels/cpu/plain_rows.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/cpu/table.h"
#include "tf_sparse_opt/kernels/math/functor.h"
#include "tf_sparse_opt/kernels/math/rules.h"

namespace tso {

template <class T, class Rule, size_t... kSlot>
CompiledRule<T> Compile(std::index_sequence<kSlot...>) {
  static_assert(sizeof...(kSlot) <= kMaxSlots);
  CompiledRule<T> compiled{sizeof...(kSlot), sizeof(Rule) / sizeof(T)};
  compiled.update = [](const T* coefficients, const Transform<T>& transform, T* w, const T* g,
                       [[maybe_unused]] T* const* slots, int size) {
    Vectorised([&] {
      UpdateElements(FromCoefficients<Rule>(coefficients), transform, size, w, g, slots[kSlot]...);
    });
  };
  compiled.update_plain_rows = [](const T* coefficients, const Transform<T>& transform,
                                  const Gradient& gradient, const Table<T>& table, int64_t begin,
                                  int64_t end) {
    Vectorised([&] {
      UpdatePlainRows(FromCoefficients<Rule>(coefficients), transform, gradient, table, begin, end,
                      table.slots[kSlot]...);
    });
  };
  if constexpr (kHasRowSlot<Rule>) {
    compiled.begin_row = [](const T* coefficients, T mean_square, T& slot, T* out) {
      Rule rule = FromCoefficients<Rule>(coefficients);
      rule.BeginRow(mean_square, slot);
      std::memcpy(out, &rule, sizeof rule);
    };
  }
  return compiled;
}

template <class T>
CompiledRule<T> FindRule(const std::string& name) {
  CompiledRule<T> found;
  ForEachRule<T>([&](const char* candidate, auto rule) {
    using Rule = decltype(rule);
    constexpr int kSlots = Arity(&Rule::operator()) - 2;
    if (name == candidate) found = Compile<T, Rule>(std::make_index_sequence<kSlots>());
  });
  return found;
}

}  // namespace tso
