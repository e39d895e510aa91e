// Sums the rows of each bag of ids, without ever storing a row for each id.
#pragma once

#include <cstdint>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"

namespace tso {

struct Bags {
  const int64_t* ids;
  int64_t entries, count;
  const int64_t* splits;  // Where each bag starts, and the last one ends. Null if all are as long.
  bool mask_zero;

  int64_t Start(int64_t bag) const {
    return splits != nullptr ? splits[bag] : count == 0 ? 0 : bag * (entries / count);
  }
  bool Counts(int64_t entry) const { return !mask_zero || ids[entry] != 0; }
};

// Writes a row of `sums` for each bag. `weights` may be null.
template <class T>
void Pool(const IdleRows<T>& table, const Bags& bags, const T* weights, T* sums, int threads);

// Writes for each id the dot product of its row with its bag's row of `gradient`; zero if masked.
// Returns whether the table still gives `sums`, bit for bit.
template <class T>
bool PoolDots(const IdleRows<T>& table, const Bags& bags, const T* weights, const T* sums,
              const T* gradient, T* dots, int threads);

// The number of ids that are not masked.
int64_t CountEntries(const Bags& bags);

// Lists the bag of each id that is not masked. With a mask, it also lists those ids and, unless
// `places` is null, the place of each among all ids.
void ListEntries(const Bags& bags, int64_t* ids, int32_t* bag_of, int32_t* places);

}  // namespace tso
