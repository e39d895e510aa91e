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
  constexpr int64_t kRowsAhead = 8;
  const int64_t width = rows.width;
  for (int64_t i = begin; i < end; ++i) {
    if (i + kRowsAhead < end) {
      const int64_t ahead = rows.ids[i + kRowsAhead] * width;
      (Prefetch(rows.slots[kSlot] + ahead, width * sizeof(T)), ...);
      if (rows.stored == nullptr) Prefetch(rows.weights + ahead, width * sizeof(T));
    }
    const int64_t id = rows.ids[i];
    const int64_t history = rows.stamps != nullptr ? static_cast<int64_t>(rows.stamps[id]) : i;
    const T* factors = rows.factors + history * (sizeof(Rule) / sizeof(T));
    const Rule rule = FromCoefficients<Rule>(factors);
    if (rows.stored != nullptr) {
      const auto read = [rule](T& out, T stored, auto... slots) { rule(out = stored, slots...); };
      ForEachElement<T>(width, read, rows.weights + i * width, rows.stored + i * width,
                        static_cast<const T*>(rows.slots[kSlot] + id * width)...);
    } else {
      ForEachElement<T>(width, rule, rows.weights + id * width, rows.slots[kSlot] + id * width...);
      if (rows.stamps != nullptr) rows.stamps[id] = rows.stamp;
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
void CatchUp(const CompiledIdleRule<T>& rule, const IdleRows<T>& rows, int64_t count, int threads) {
  const int64_t share = 1 + (1 << 15) / std::max<int64_t>(rows.width, 32);
  ParallelFor((count + share - 1) / share, threads, [&](int64_t task, int) {
    rule.catch_up(rows, task * share, std::min(count, (task + 1) * share));
  });
}

template CompiledIdleRule<float> FindIdleRule(const std::string&);
template CompiledIdleRule<double> FindIdleRule(const std::string&);
template void CatchUp(const CompiledIdleRule<float>&, const IdleRows<float>&, int64_t, int);
template void CatchUp(const CompiledIdleRule<double>&, const IdleRows<double>&, int64_t, int);

}  // namespace tso
