#include "tf_sparse_opt/kernels/cpu/catch_up.h"

#include <algorithm>
#include <utility>

#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/math/idle_rules.h"

namespace tso {
namespace {

template <class Rule, class T, size_t... kSlot>
void CatchUpRows(const IdleRows<T> rows, int64_t begin, int64_t end,
                 std::index_sequence<kSlot...>) {
  constexpr int64_t kRowsAhead = 24 / (2 + sizeof...(kSlot));
  const int64_t width = rows.width, bytes = width * sizeof(T);
  const T* const table = rows.stored == nullptr ? rows.weights : rows.stored;
  for (int64_t i = begin; i < end; ++i) {
    if (i + kRowsAhead < rows.count) {
      const int64_t ahead = rows.ids[i + kRowsAhead];
      if (rows.stamps != nullptr) Prefetch(rows.stamps + ahead, 1);
      if (rows.row_slot != nullptr) Prefetch(rows.row_slot + ahead, 1);
      if (rows.stored == nullptr || rows.stored_is_table) Prefetch(table + ahead * width, bytes);
      (Prefetch(rows.slots[kSlot] + ahead * width, bytes), ...);
    }
    const int64_t id = rows.ids[i];
    const int64_t history =
        rows.stamps == nullptr ? i : idle::HistoryOf(rows.stamps[id], rows.histories);
    Rule rule = FromCoefficients<Rule>(rows.factors + history * (sizeof(Rule) / sizeof(T)));
    bool is_owed = true;
    if constexpr (std::is_base_of_v<idle::Factors<T>, Rule>) {
      is_owed = !rule.ChangeNothing();
      if (is_owed && rows.row_slot != nullptr) {
        T v = rows.row_slot[id];
        rule.BeginRow(v);
        if (rows.stored == nullptr) rows.row_slot[id] = v;
      }
    }
    if (rows.stored == nullptr) {
      if (is_owed) {
        ForEachElement<T>(width, rule, rows.weights + id * width,
                          rows.slots[kSlot] + id * width...);
      }
      if (rows.stamps != nullptr) rows.stamps[id] = rows.stamp;
      continue;
    }
    const T* stored = rows.stored + (rows.stored_is_table ? id : i) * width;
    const auto read = [rule](T& out, T w, auto... slots) { rule(out = w, slots...); };
    if (is_owed) {
      ForEachElement<T>(width, read, rows.weights + i * width, stored,
                        static_cast<const T*>(rows.slots[kSlot] + id * width)...);
    } else {
      ForEachElement<T>(width, [](T& out, T w) { out = w; }, rows.weights + i * width, stored);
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
