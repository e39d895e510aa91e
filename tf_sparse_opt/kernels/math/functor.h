// What a loop needs to know about a functor, and how to make one from its coefficients.
#pragma once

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
  std::memcpy(&functor, coefficients, sizeof functor);
  return functor;
}

template <class Rule, class = void>
constexpr bool kHasRowSlot = false;
template <class Rule>
constexpr bool kHasRowSlot<Rule, std::void_t<decltype(&Rule::BeginRow)>> = true;

}  // namespace tso
