// The kernels of a step: the norm of a gradient, the update, and the catch-up of other rows.
#pragma once

#include "tf_sparse_opt/kernels/cuda/runs.h"
#include "tf_sparse_opt/kernels/cuda/table.h"
#include "tf_sparse_opt/kernels/math/rules.h"
#include "tf_sparse_opt/kernels/math/transform.h"

namespace tso::cuda {

// The scalars of a launch, in the order of `numbers` in backends/cuda/arguments.py.
template <class T>
struct Numbers {
  T* numbers;

  bool Gate() const { return numbers[0] != 0; }
  float Stamp() const { return numbers[1]; }
  Transform<T> GetTransform() const {
    auto transform = FromCoefficients<Transform<T>>(numbers + 2);
    if (transform.limit == 0) transform.limit = INFINITY;
    return transform;
  }
  const T* Coefficients() const { return numbers + 2 + sizeof(Transform<T>) / sizeof(T); }
};

// The gradient after the transform. Without `l2`, not even an infinite weight may reach it.
template <class T>
T Transformed(const Transform<T>& transform, T g, T w) {
  return transform.Gradient(g, transform.l2 != 0 ? w : 0);
}

// For each task, the sum of squares of the gradient as a rule would see it.
template <class Gradient, class Table, class Team = typename Table::Team>
struct Measure : Numbers<typename Team::T> {
  Gradient gradient;
  Table table;  // Only `l2` needs its weights.
  double* squares;

  void Run() const {
    const auto transform = this->GetTransform();
    gradient.ForEachTask([&](uint32_t task) {
      double sum = 0;
      gradient.ForEachRun(task, [&](int64_t id, uint32_t begin, uint32_t end) {
        Team::ForEachColumn([&](int column) {
          typename Team::Part w{};
          if (table.weights != nullptr) w = table.Load(id, column).w;
          const auto g = gradient.Sum(begin, end, column);
          Team::ForEachElement([&](int i) {
            const double seen = Transformed(transform, g.at[i], w.at[i]);
            sum += seen * seen;
          });
        });
      });
      sum = Team::Sum(sum);
      if (Team::Leads()) squares[task] = sum;
    });
  }
};

// Sums each row's entries, catches the row up and applies the rule.
template <class Gradient, class Table, class Rule, class Team = typename Table::Team>
struct Update : Numbers<typename Team::T> {
  using T = typename Team::T;
  static_assert(Arity(&Rule::operator()) == 2 + Table::kSlots);

  Gradient gradient;
  Table table;

  void Run() const {
    if (!this->Gate()) return;
    gradient.ForEachTask([&](uint32_t task) {
      gradient.ForEachRun(task, [&](int64_t id, uint32_t begin, uint32_t end) {
        UpdateRow(table.Open(id), begin, end);
      });
    });
  }

 private:
  void UpdateRow(typename Table::Row row, uint32_t begin, uint32_t end) const {
    const auto transform = this->GetTransform();
    Rule rule = FromCoefficients<Rule>(this->Coefficients());
    typename Table::Parts parts;
    typename Team::Part g;
    const auto fetch = [&](int column) {
      parts = table.Load(row.id, column);
      g = gradient.Sum(begin, end, column);
    };
    // Where one pass covers the row, its loads start before the wait for the row's stamp.
    constexpr bool kOnePass = Team::kWidth <= Team::kStride;
    if constexpr (kOnePass) Team::ForEachColumn(fetch);
    const auto pending = table.PendingFor(row);
    const auto prepare = [&](int column) {
      if constexpr (!kOnePass) fetch(column);
      table.CatchUp(pending, parts);
      Team::ForEachElement(
          [&](int i) { g.at[i] = Transformed(transform, g.at[i], parts.w.at[i]); });
    };

    if constexpr (kHasRowSlot<Rule>) {
      T squares = 0;
      Team::ForEachColumn([&](int column) {
        prepare(column);
        Team::ForEachElement([&](int i) { squares += g.at[i] * g.at[i]; });
      });
      rule.BeginRow(MeanSquare(Team::Sum(squares), Team::kWidth), row.slot);
    }
    Team::ForEachColumn([&](int column) {
      if constexpr (!(kHasRowSlot<Rule> && kOnePass)) prepare(column);
      Team::ForEachElement([&](int i) {
        if (transform.decay != 0) parts.w.at[i] = transform.Weight(parts.w.at[i]);
        Apply(rule, parts, g.at[i], i);
      });
      table.Store(row.id, column, parts);
    });
    table.Close(row, this->Stamp());
  }

  // Applies the rule to element `i`. Each recursive call adds one slot's element to the arguments,
  // until the rule has them all.
  template <class... Slots>
  static void Apply(const Rule& rule, typename Table::Parts& parts, T g, int i, Slots&... slots) {
    if constexpr (sizeof...(slots) == Table::kSlots) {
      rule(parts.w.at[i], g, slots...);
    } else {
      Apply(rule, parts, g, i, slots..., parts.slots[sizeof...(slots)].at[i]);
    }
  }
};

// Applies their pending steps to distinct rows, and marks those that are at rest.
template <class Table, class Team = typename Table::Team>
struct CatchUp : Numbers<typename Team::T> {
  Table table;
  int64_t* sizes;  // The number of ids, and the number of the table's rows.
  int64_t* ids;

  void Run() const {
    if (!this->Gate()) return;
    Team::ForEachTask(sizes[0], [&](uint32_t task) {
      const int64_t id = ids[task];
      if (id < 0 || id >= sizes[1]) return;
      auto row = table.Open(id);
      const auto pending = table.PendingFor(row);
      typename Team::T moving = 0;
      Team::ForEachColumn([&](int column) {
        auto parts = table.Load(id, column);
        table.CatchUp(pending, parts);
        if (pending.any) table.Store(id, column, parts);
        moving += table.Moves(parts);
      });
      table.Close(row, this->Stamp() + (Team::Sum(moving) == 0 ? idle::kAtRest : 0));
    });
  }
};

}  // namespace tso::cuda
