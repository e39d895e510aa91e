// Runs of 16-bit elements, to and from float. The loops of the rules call these and do not inline
// them, so that each rule is compiled once for all formats.
#pragma once

#include <cstdint>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/cpu/gradient.h"

namespace tso {

// `offset` is the place of the first element in `data`, which has a 16-bit `dtype`.
void Widen(Dtype dtype, const void* data, int64_t offset, int64_t size, float* to);
void StoreNearest(Dtype dtype, void* data, int64_t offset, int64_t size, const float* from);
void StoreStochastically(Dtype dtype, void* data, int64_t offset, int64_t size, const float* from,
                         uint32_t key);

// `Gradient::SumRows` for a whole row of a 16-bit gradient.
void SumHalfRows(const Gradient& gradient, const Line& line, float* to);

}  // namespace tso
