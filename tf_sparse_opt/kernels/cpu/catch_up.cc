#include "tf_sparse_opt/kernels/cpu/catch_up.h"

#include <algorithm>
#include <utility>

#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/math/idle_rules.h"

namespace tso {
namespace {

// 16-bit rows go through a buffer, so many elements at a time.
constexpr int64_t kBuffer = 256;

template <class T>
T* Widened(const IdleRows<T>& rows, int64_t offset, int64_t size, T* buffer) {
  WithType<T>(rows.dtype, rows.weights, [&](const auto* data) {
    for (int64_t i = 0; i < size; ++i) buffer[i] = static_cast<T>(data[offset + i]);
  });
  return buffer;
}

// The table is rounded stochastically, and the output of a read to the nearest.
template <class T>
void Narrow(const IdleRows<T>& rows, int64_t offset, int64_t size, const T* w) {
  const bool is_read = rows.output != nullptr;
  WithType<T>(rows.dtype, is_read ? rows.output : rows.weights, [&](auto* data) {
    using Stored = std::remove_pointer_t<decltype(data)>;
    if constexpr (!std::is_same_v<Stored, T>) {
      const uint32_t counter = rows.rounding_key + static_cast<uint32_t>(offset);
      for (int64_t i = 0; i < size; ++i) {
        data[offset + i] =
            is_read ? Stored::Nearest(w[i]) : RoundStochastically<Stored>(w[i], counter + i);
      }
    }
  });
}

template <class Rule, class T, size_t... kSlot>
void CatchUpRows(const IdleRows<T> rows, int64_t begin, int64_t end,
                 std::index_sequence<kSlot...>) {
  constexpr int64_t kRowsAhead = 24 / (2 + sizeof...(kSlot));
  const bool is_16_bit = rows.dtype != kDtype<T>, is_read = rows.output != nullptr;
  const int64_t width = rows.width, bytes = width * sizeof(T);
  const int64_t stored_bytes = is_16_bit ? width * 2 : bytes, tile = is_16_bit ? kBuffer : width;
  alignas(kCacheLine) T widened[kBuffer], to_narrow[kBuffer];
  for (int64_t i = begin; i < end; ++i) {
    if (i + kRowsAhead < rows.count) {
      const int64_t ahead = rows.ids[i + kRowsAhead];
      if (rows.stamps != nullptr) Prefetch(rows.stamps + ahead, 1);
      if (rows.row_slot != nullptr) Prefetch(rows.row_slot + ahead, 1);
      if (!rows.gathered) {
        Prefetch(static_cast<const char*>(rows.weights) + ahead * stored_bytes, stored_bytes);
      }
      (Prefetch(rows.slots[kSlot] + ahead * width, bytes), ...);
    }
    const int64_t id = rows.ids[i];
    const int64_t history =
        rows.stamps == nullptr ? i : idle::HistoryOf(rows.stamps[id], rows.histories);
    Rule rule = FromCoefficients<Rule>(rows.factors + history * (sizeof(Rule) / sizeof(T)));
    bool is_behind = true;
    if constexpr (std::is_base_of_v<idle::Factors<T>, Rule>) {
      is_behind = !rule.ChangeNothing();
      if (is_behind && rows.row_slot != nullptr) {
        T v = rows.row_slot[id];
        rule.BeginRow(v);
        if (!is_read) rows.row_slot[id] = v;
      }
    }
    if (!is_read && rows.stamps != nullptr) rows.stamps[id] = rows.stamp;
    if (!is_read && !is_behind) continue;
    for (int64_t column = 0; column < width; column += tile) {
      const int64_t size = std::min(tile, width - column);
      const int64_t by_id = id * width + column, by_place = i * width + column;
      const int64_t offset = rows.gathered ? by_place : by_id;
      T* w =
          is_16_bit ? Widened(rows, offset, size, widened) : static_cast<T*>(rows.weights) + offset;
      if (!is_read) {
        ForEachElement<T>(size, rule, w, rows.slots[kSlot] + by_id...);
        if (is_16_bit) Narrow(rows, by_id, size, w);
        continue;
      }
      const bool narrows = is_16_bit && rows.gathered;
      T* output = narrows ? to_narrow : static_cast<T*>(rows.output) + by_place;
      const T* stored = w;
      if (is_behind) {
        const auto read = [rule](T& out, T w, auto... slots) { rule(out = w, slots...); };
        ForEachElement<T>(size, read, output, stored,
                          static_cast<const T*>(rows.slots[kSlot] + by_id)...);
      } else {
        ForEachElement<T>(size, [](T& out, T w) { out = w; }, output, stored);
      }
      if (narrows) Narrow(rows, by_place, size, output);
    }
  }
}

}  // namespace

template <class T>
CompiledIdleRule<T> FindIdleRule(const std::string& name) {
  CompiledIdleRule<T> found;
  idle::ForEachRule<T>([&](const char* candidate, auto rule) {
    if (name != candidate) return;
    using Rule = decltype(rule);
    constexpr int kSlots = Arity(&Rule::operator()) - 1;
    found.slots = kSlots;
    found.factors = sizeof(Rule) / sizeof(T);
    found.catch_up = [](const IdleRows<T>& rows, int64_t begin, int64_t end) {
      Vectorised([&] { CatchUpRows<Rule>(rows, begin, end, std::make_index_sequence<kSlots>()); });
    };
  });
  return found;
}

template <class T>
void CatchUp(const CompiledIdleRule<T>& rule, const IdleRows<T>& rows, int threads) {
  const int64_t count = rows.count;
  const int64_t share = 1 + (1 << 15) / std::max<int64_t>(rows.width, 32);
  ParallelFor((count + share - 1) / share, threads, [&](int64_t task, int) {
    rule.catch_up(rows, task * share, std::min(count, (task + 1) * share));
  });
}

template CompiledIdleRule<float> FindIdleRule(const std::string&);
template CompiledIdleRule<double> FindIdleRule(const std::string&);
template void CatchUp(const CompiledIdleRule<float>&, const IdleRows<float>&, int);
template void CatchUp(const CompiledIdleRule<double>&, const IdleRows<double>&, int);

}  // namespace tso
