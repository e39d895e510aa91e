// A map from keys to rows. The twin of core/keys.py, which describes it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/buckets.h"
#include "tf_sparse_opt/kernels/math/hashing.h"

namespace tso {

struct KeyMap {
  enum Row { kPadding, kUnknown, kFirst };
  enum class Evict { kNone, kLru, kLfu };
  static constexpr int kCountBits = 22;
  static constexpr int64_t kMark = int64_t{1} << kCountBits, kOneStep = 2 * kMark;
  static constexpr int64_t kMostSteps = int64_t{1} << (62 - kCountBits);

  struct Header {
    int64_t step, salt, used, admitted, removed, unknown, turned_away, marked, stock_steps;
  };
  struct Policy {
    int64_t min_count;
    Evict evict;
    std::optional<int64_t> max_idle_steps, mask_key;
  };
  struct Admission {
    std::vector<int64_t> keys, rows, old_keys, old_stamps;
    int64_t turned_away = 0;
    Header header;  // As it is after the admission.
  };

  // See `Backend.admit` in backends/protocol.py. It fills in `ids`.
  Admission Admit(const int64_t* batch, int64_t count, std::vector<int64_t> exempt,
                  int64_t* ids) const;
  // The uniform draws for the rows of these keys.
  void Draw(const std::vector<int64_t>& of, int64_t width, float* draws) const;

  uint64_t Hash(int64_t key) const { return Mix64(key ^ header.salt); }

  Header header;
  Policy policy;
  int64_t capacity;
  int64_t *keys, *stamps;
  Buckets index, counters;
  int threads;
};

}  // namespace tso
