// A whole step: cuts a gradient into tasks, and runs the row loop on each.
#pragma once

#include <numeric>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/row_loop.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

namespace tso {

// Calls `body(loop, task, first line, end line)` for each task of the gradient, in parallel.
template <class T, class Body>
void RunTasks(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
              int threads, const Body& body) {
  const int64_t tasks = gradient.Tasks();
  const int64_t room = gradient.IsByColumns() ? gradient.groups : 0;
  std::vector<T> scratch(room * Workers(tasks, threads));
  ParallelFor(tasks, threads, [&](int64_t task, int worker) {
    Vectorised([&] {
      RowLoop<T> loop(gradient, table, transform, scratch.data() + room * worker);
      body(loop, task, gradient.FirstLine(task, tasks), gradient.FirstLine(task + 1, tasks));
    });
  });
}

// With a `pending_rule`, it first catches up each block of rows, which then stay in the cache.
template <class T>
void ApplyGradient(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
                   const CompiledRule<T>& rule, const T* coefficients,
                   const CompiledIdleRule<T>& pending_rule, const IdleRows<T>& pending,
                   int threads) {
  const int64_t block = 1 + 2048 / std::max<int64_t>(gradient.width, 32);
  RunTasks(gradient, table, transform, threads,
           [&](RowLoop<T>& loop, int64_t, int64_t begin, int64_t end) {
             if (pending_rule.catch_up == nullptr)
               return loop.Update(begin, end, rule, coefficients);
             for (; begin < end; begin += block) {
               pending_rule.catch_up(pending, begin, std::min(begin + block, end));
               loop.Update(begin, std::min(begin + block, end), rule, coefficients);
             }
           });
}

// The sum of squares of the gradient as a rule would see it.
template <class T>
double MeasureGradient(const Gradient& gradient, const Table<T>& table,
                       const Transform<T>& transform, int threads) {
  std::vector<double> sums(gradient.Tasks());
  RunTasks(gradient, table, transform, threads,
           [&](RowLoop<T>& loop, int64_t task, int64_t begin, int64_t end) {
             sums[task] = loop.Measure(begin, end);
           });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace tso
