// Turns the functors of rules.h into vectorised loops over a run of elements.
#pragma once

#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#include "rules.h"
#include "simd.h"

namespace tso {

constexpr int kMaxSlots = 4, kMaxCoefficients = 12;

// What the options do to a gradient and a weight before the rule sees them. The twin of
// engine/transform.py.
template <class T>
struct Transform {
  T scale, limit, shrink, l2, decay;

  bool IsScaleOnly() const { return limit == INFINITY && l2 == 0 && decay == 0; }
  T Gradient(T g, T w) const {
    g *= scale;
    g = g < -limit ? -limit : g;  // Written so that NaN passes through.
    g = g > limit ? limit : g;
    return g * shrink + l2 * w;
  }
  T Weight(T w) const { return w - decay * w; }
};

template <class T>
struct CompiledRule {
  int slots = 0, coefficients = 0;
  void (*update)(const T* coefficients, const Transform<T>&, T* w, const T* g, T* const* slots,
                 int size) = nullptr;
  // Null unless the rule has a per-row slot. Writes the coefficients for one row to `out`.
  void (*begin_row)(const T* coefficients, T mean_square, T& slot, T* out) = nullptr;
};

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

template <class Rule, class T, class... Slots>
void UpdateElements(const Rule rule, const Transform<T> transform, int size, T* __restrict w,
                    const T* __restrict g, Slots* __restrict... slots) {
  if (transform.IsScaleOnly()) {
#pragma omp simd
    for (int i = 0; i < size; ++i)
      rule(w[i], g[i] * transform.scale * transform.shrink, slots[i]...);
    return;
  }
#pragma omp simd
  for (int i = 0; i < size; ++i) {
    const T gradient = transform.Gradient(g[i], w[i]);
    w[i] = transform.Weight(w[i]);
    rule(w[i], gradient, slots[i]...);
  }
}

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
  if constexpr (kHasRowSlot<Rule>) {
    compiled.begin_row = [](const T* coefficients, T mean_square, T& slot, T* out) {
      Rule rule = FromCoefficients<Rule>(coefficients);
      rule.BeginRow(mean_square, slot);
      std::memcpy(out, &rule, sizeof rule);
    };
  }
  return compiled;
}

// The rule of that name; its `update` is null if there is none.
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
