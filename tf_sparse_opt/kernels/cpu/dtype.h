// The formats in which weights and gradients are stored.
#pragma once

#include <type_traits>

#include "tf_sparse_opt/kernels/math/half.h"

namespace tso {

enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16 };

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float> ? Dtype::kFloat32 : Dtype::kFloat64;

// Whether T is the type of the arithmetic on elements stored as `dtype`.
template <class T>
bool ComputesIn(Dtype dtype) {
  return (dtype == Dtype::kFloat64) == std::is_same_v<T, double>;
}

// Calls `body` with `data` as a pointer to `dtype`, which is T or, for float, a 16-bit format.
template <class T, class Body>
auto WithType(Dtype dtype, void* data, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::kFloat16) return body(static_cast<Float16*>(data));
    if (dtype == Dtype::kBFloat16) return body(static_cast<BFloat16*>(data));
  }
  return body(static_cast<T*>(data));
}

}  // namespace tso
