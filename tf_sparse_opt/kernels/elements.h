// Applies a functor, with the options' transform, to a run of elements.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "simd.h"

namespace tso {

constexpr int kMaxSlots = 4, kMaxCoefficients = 12;

// What the options do to a gradient and a weight before the rule sees them. The twin of
// engine/transform.py.
template <class T>
struct Transform {
  T scale, limit, shrink, l2, decay;

  bool KeepsGradient() const { return scale == 1 && limit == INFINITY && shrink == 1 && l2 == 0; }
  bool IsScaleOnly() const { return limit == INFINITY && l2 == 0 && decay == 0; }
  T Gradient(T g, T w) const {
    g *= scale;
    g = g < -limit ? -limit : g;  // Written so that NaN passes through.
    g = g > limit ? limit : g;
    return g * shrink + l2 * w;
  }
  T Weight(T w) const { return w - decay * w; }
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
void UpdateElements(const Rule rule, const Transform<T> transform, int size, T* weights,
                    const T* gradient, Slots*... slots) {
  const auto scaled = [=](T& w, T g, Slots&... s) {
    rule(w, g * transform.scale * transform.shrink, s...);
  };
  const auto transformed = [=](T& w, T g, Slots&... s) {
    g = transform.Gradient(g, w);
    w = transform.Weight(w);
    rule(w, g, s...);
  };
  transform.IsScaleOnly() ? ForEachElement<T>(size, scaled, weights, gradient, slots...)
                          : ForEachElement<T>(size, transformed, weights, gradient, slots...);
}

// Of the gradient as a rule would see it. Only `l2` reads `w`.
template <class T>
double SumOfTransformedSquares(const Transform<T> transform, int size, const T* g, const T* w,
                               T* __restrict buffer) {
  if (transform.KeepsGradient()) return SumOfSquares(g, size);
  if (transform.l2 != 0) {
    for (int i = 0; i < size; ++i) buffer[i] = transform.Gradient(g[i], w[i]);
  } else {
    for (int i = 0; i < size; ++i) buffer[i] = transform.Gradient(g[i], 0);
  }
  return SumOfSquares(buffer, size);
}

}  // namespace tso
