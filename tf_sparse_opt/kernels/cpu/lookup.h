// Copies out a row for each id, as it would be after its pending steps.
#pragma once

#include <cstdint>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"

namespace tso {

// Copies the weights of the rows at `ids` to `to`, which has the table's dtype.
template <class T>
void Gather(const IdleRows<T>& rows, const int64_t* ids, int64_t count, void* to, int threads);

// Copies the rows at `ids` of a slot to `to`. `slot` must be one of the slots of `rows`.
template <class T>
void GatherSlot(const IdleRows<T>& rows, const T* slot, const int64_t* ids, int64_t count, T* to,
                int threads);

}  // namespace tso
