// The step of one variable: cuts its gradient into tasks, and runs the row loop on each.
#pragma once

#include <vector>

#include "tf_sparse_opt/kernels/cpu/row_loop.h"
#include "tf_sparse_opt/kernels/cpu/work.h"

namespace tso {

// The work of `body(loop, task, first line, end line)` for each task of the gradient.
template <class T, class Body>
Work ByTasks(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
             const Body& body) {
  const int64_t tasks = gradient.Tasks();
  const auto run = [=](int64_t task, void* scratch) {
    Vectorised([&] {
      RowLoop<T> loop(gradient, table, transform, static_cast<T*>(scratch));
      body(loop, task, gradient.FirstLine(task, tasks), gradient.FirstLine(task + 1, tasks));
    });
  };
  const int64_t room = gradient.IsByColumns() ? gradient.groups * sizeof(T) : 0;
  return {tasks, gradient.Effort(), run, room};
}

template <class T>
Work ApplyGradient(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
                   const CompiledRule<T>& rule, const std::vector<T>& coefficients) {
  return ByTasks(gradient, table, transform,
                 [=](RowLoop<T>& loop, int64_t, int64_t begin, int64_t end) {
                   loop.Update(begin, end, rule, coefficients.data());
                 });
}

// Gives `sums` each task's sum of squares of the gradient as a rule would see it.
template <class T>
Work MeasureGradient(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
                     std::vector<double>& sums) {
  sums.resize(gradient.Tasks());
  return ByTasks(gradient, table, transform,
                 [&sums](RowLoop<T>& loop, int64_t task, int64_t begin, int64_t end) {
                   sums[task] = loop.Measure(begin, end);
                 });
}

}  // namespace tso
