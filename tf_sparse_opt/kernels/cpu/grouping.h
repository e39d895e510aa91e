// Finds which entries of a sparse gradient share an index.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "tf_sparse_opt/kernels/cpu/gradient.h"

namespace tso {

// One group for each distinct index.
struct Groups {
  virtual ~Groups() = default;

  virtual int32_t size() const = 0;

  // Entries order[starts[u]] ... order[starts[u + 1] - 1] all have the index ids[u], and keep the
  // order that they had. The arrays hold `size()` and `size() + 1` elements, and one for each
  // entry.
  virtual void Write(int64_t* ids, int32_t* starts, int32_t* order) const = 0;
};

// Groups by a hash table, in order of first appearance until sorted.
class Grouping : public Groups {
 public:
  // `Index` is int32_t or int64_t.
  template <class Index>
  Grouping(const Index* indices, int32_t count);

  int32_t size() const override { return groups_; }
  void Write(int64_t* ids, int32_t* starts, int32_t* order) const override;

  const int64_t* distinct() const { return ids(); }

  void Sort();

 private:
  int64_t* ids() const { return padded_ids_.get() + 1; }

  const int32_t count_;
  const std::unique_ptr<int64_t[]> padded_ids_;
  const std::unique_ptr<int32_t[]> group_of_;
  const int32_t groups_;
};

// The first id that is not in [0, limit).
std::optional<int64_t> FirstOutOfRange(const int64_t* ids, int64_t count, int64_t limit);

// Whether the loops can trust the groups of a sparse gradient, whose ids must lie in [0, limit).
bool IsGrouping(const Gradient& gradient, int64_t limit);

}  // namespace tso
