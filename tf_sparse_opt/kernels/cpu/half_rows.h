// Runs of 16-bit elements, to and from float. The loops of the rules inline only the usual case
// of bfloat16, and call the rest, so that each rule is compiled once for all formats.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/cpu/gradient.h"

namespace tso {

// Convert `size` elements to or from float. `offset` is the place of the first element in `data`,
// which has a 16-bit `dtype`.
void Widen(Dtype dtype, const void* data, int64_t offset, int64_t size, float* to);
void StoreNearest(Dtype dtype, void* data, int64_t offset, int64_t size, const float* from);
void StoreStochastically(Dtype dtype, void* data, int64_t offset, int size, const float* from,
                         uint32_t key);

// The usual case of `StoreStochastically`. Returns whether it was right for every element.
inline bool StoreByCarry(BFloat16* to, int size, const float* from, uint32_t counter) {
  uint32_t most = 0;
#pragma omp simd reduction(max : most)
  for (int i = 0; i < size; ++i) {
    const uint32_t magnitude = BitCast<uint32_t>(from[i]) & ~kSignBit;
    most = std::max(most, magnitude == 0 ? 0 : magnitude - kLeastByCarry);
    to[i].bits = RoundByCarry(from[i], counter + i).bits;
  }
  return most <= kMostByCarry - kLeastByCarry;
}

// `Gradient::SumRows` for a whole row of a 16-bit gradient.
void SumHalfRows(const Gradient& gradient, const Line& line, float* to);

}  // namespace tso
