// What a loop needs to know about a functor, and how to make one from its coefficients.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace tso {

constexpr int kMaxSlots = 4, kMaxCoefficients = 12;

template <class Functor, class... Arguments>
constexpr int Arity(void (Functor::*)(Arguments...) const) {
  return sizeof...(Arguments);
}

template <class Functor, class T>
Functor FromCoefficients(const T* coefficients) {
  static_assert(sizeof(Functor) <= kMaxCoefficients * sizeof(T));
  Functor functor;
  static_assert(std::is_trivially_copyable_v<Functor>);
  std::memcpy(&functor, coefficients, sizeof functor);
  return functor;
}

template <class Rule, class = void>
constexpr bool kHasRowSlot = false;
template <class Rule>
constexpr bool kHasRowSlot<Rule, std::void_t<decltype(&Rule::BeginRow)>> = true;

// The mean square of a row's gradient, for `BeginRow`. It is zero for a row without elements.
inline double MeanSquare(double square_sum, int64_t width) {
  return square_sum / (width > 0 ? width : 1);
}

}  // namespace tso
