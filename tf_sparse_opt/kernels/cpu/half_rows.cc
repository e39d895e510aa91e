#include "tf_sparse_opt/kernels/cpu/half_rows.h"

#include <algorithm>
#include <type_traits>

#include "tf_sparse_opt/kernels/cpu/simd.h"

namespace tso {
namespace {

template <class Body>
void WithHalf(Dtype dtype, const void* data, const Body& body) {
  void* const untyped = const_cast<void*>(data);
  dtype == Dtype::kFloat16 ? Vectorised([=] { body(static_cast<Float16*>(untyped)); })
                           : Vectorised([=] { body(static_cast<BFloat16*>(untyped)); });
}

}  // namespace

void Widen(Dtype dtype, const void* data, int64_t offset, int64_t size, float* to) {
  WithHalf(dtype, data, [=](const auto* from) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) to[i] = static_cast<float>(from[offset + i]);
  });
}

void StoreNearest(Dtype dtype, void* data, int64_t offset, int64_t size, const float* from) {
  WithHalf(dtype, data, [=](auto* to) {
    using Half = std::remove_pointer_t<decltype(to)>;
    for (int64_t i = 0; i < size; ++i) to[offset + i] = Half::Nearest(from[i]);
  });
}

void StoreStochastically(Dtype dtype, void* data, int64_t offset, int size, const float* from,
                         uint32_t key) {
  WithHalf(dtype, data, [=](auto* to) {
    using Half = std::remove_pointer_t<decltype(to)>;
    const uint32_t counter = key + static_cast<uint32_t>(offset);
    if constexpr (std::is_same_v<Half, BFloat16>) {
      if (StoreByCarry(to + offset, size, from, counter)) return;
    }
    for (int i = 0; i < size; ++i) {
      to[offset + i] = RoundStochastically<Half>(from[i], counter + i);
    }
  });
}

void SumHalfRows(const Gradient& gradient, const Line& line, float* to) {
  WithHalf(gradient.dtype, gradient.values,
           [&, to](const auto* values) { gradient.SumRows(values, line, line.length, to); });
}

}  // namespace tso
