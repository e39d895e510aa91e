// Applies a functor, with the options' transform, to a run of elements.
#pragma once

#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/math/transform.h"

namespace tso {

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

// The sum of squares of the gradient after the transform. `w` is read only if `l2` is set.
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
