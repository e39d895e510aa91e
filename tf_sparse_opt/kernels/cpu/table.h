// The buffers that a step writes.
#pragma once

#include <cstdint>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

// A variable and its slots. T is the type of the arithmetic and of the slots.
template <class T>
struct Table {
  Dtype dtype{};
  void* weights = nullptr;
  T* master = nullptr;  // The float32 copy of 16-bit weights, if they have one.
  T* sums = nullptr;  // Accumulated gradients, if they stand in for the values. Updates zero them.
  T* row_slot = nullptr;
  T* slots[kMaxSlots] = {};
  int slot_count = 0;
  uint32_t rounding_key = 0;
  // If rows have pending steps: each is caught up just before its update, and gets this stamp.
  const IdleRows<T>* pending = nullptr;
  float stamp = 0;
};

}  // namespace tso
