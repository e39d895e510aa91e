#include "tf_sparse_opt/kernels/cpu/catch_up.h"

#include <algorithm>
#include <utility>

#include "tf_sparse_opt/kernels/cpu/half_rows.h"

namespace tso {
namespace {

template <class Rule, class T, size_t... kSlot>
void MoveRow(const IdleRows<T>& rows, Rule rule, int64_t id, std::index_sequence<kSlot...>) {
  if constexpr (std::is_base_of_v<idle::Factors<T>, Rule>) {
    if (rule.ChangeNothing()) return;
    if (rows.row_v != nullptr) rule.BeginRow(rows.row_v[id]);
  }
  const int64_t begin = id * rows.width, end = begin + rows.width;
  const bool is_16_bit = rows.dtype != kDtype<T>;
  alignas(kCacheLine) T widened[kTile];
  for (int64_t at = begin; at < end; at += kTile) {
    const int64_t size = std::min<int64_t>(kTile, end - at);
    T* const w = is_16_bit ? widened : static_cast<T*>(rows.weights) + at;
    if constexpr (std::is_same_v<T, float>) {
      if (is_16_bit) Widen(rows.dtype, rows.weights, at, size, w);
    }
    ForEachElement<T>(size, rule, w, rows.slots[kSlot] + at...);
    if constexpr (std::is_same_v<T, float>) {
      if (is_16_bit) StoreStochastically(rows.dtype, rows.weights, at, size, w, rows.rounding_key);
    }
  }
}

template <class T, class Visit>
void ForEachRow(const IdleRows<T>& rows, const int64_t* ids, int64_t count, const Visit& visit) {
  const int64_t ahead = 24 / (2 + rows.slot_count);
  for (int64_t i = -ahead; i < count; ++i) {
    if (i + ahead < count) {
      const int64_t id = ids[i + ahead];
      if (rows.stamps != nullptr) Prefetch(rows.stamps + id, 1);
      if (rows.row_v != nullptr) Prefetch(rows.row_v + id, 1);
      rows.PrefetchWeights(id);
      for (int s = 0; s < rows.slot_count; ++s) {
        Prefetch(rows.slots[s] + id * rows.width, rows.width * sizeof(T));
      }
    }
    if (i >= 0) visit(i, ids[i]);
  }
}

}  // namespace

template <class T>
decltype(IdleRows<T>::move) FindIdleRule(const std::string& name) {
  decltype(IdleRows<T>::move) found = nullptr;
  idle::ForEachRule<T>([&](const char* candidate, auto rule) {
    if (name != candidate) return;
    using Rule = decltype(rule);
    found = [](const IdleRows<T>& rows, const T* factors, int64_t id) {
      using Slots = std::make_index_sequence<Arity(&Rule::operator()) - 1>;
      Vectorised([&] { MoveRow(rows, FromCoefficients<Rule>(factors), id, Slots()); });
    };
  });
  return found;
}

template <class T>
void Settle(const IdleRows<T>& rows, const int64_t* ids, int64_t count, float stamp) {
  ForEachRow(rows, ids, count, [&](int64_t, int64_t id) {
    rows.CatchUp(id, stamp);
    int moves = 0;
    for (int64_t i = 0; rows.m != nullptr && i < rows.width; ++i) {
      moves |= rows.m[id * rows.width + i] != 0;
    }
    if (!moves) rows.stamps[id] += idle::kAtRest;
  });
}

template <class T>
void MoveEach(const IdleRows<T>& rows, const int64_t* ids, int64_t count, const T* factors) {
  ForEachRow(rows, ids, count, [&](int64_t i, int64_t id) { rows.move(rows, factors + i, id); });
}

#define TSO_INSTANTIATE(T)                                                  \
  template decltype(IdleRows<T>::move) FindIdleRule<T>(const std::string&); \
  template void Settle(const IdleRows<T>&, const int64_t*, int64_t, float); \
  template void MoveEach(const IdleRows<T>&, const int64_t*, int64_t, const T*);
TSO_INSTANTIATE(float)
TSO_INSTANTIATE(double)

}  // namespace tso
