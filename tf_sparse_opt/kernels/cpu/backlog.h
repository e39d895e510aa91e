// What a deferring step does beyond its own rows: the twin of backends/portable/backlog.py.
#pragma once

#include <cstdint>
#include <string>

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/work.h"
#include "tf_sparse_opt/kernels/math/transform.h"

namespace tso {

// The entries of a backlog's header that the kernels use.
enum Header { kSteps = 0, kLastStep = 1, kHeaderEntries };

// Gives the number of the idle history of a step or of a sweep epoch. The twin of core/stamps.py.
struct Stamps {
  int64_t epoch, histories;

  int64_t Recent() const { return 2 * epoch + 2; }
  int64_t Epochs() const { return histories - 1 - Recent(); }
  int64_t OfStep(int64_t steps) const { return 1 + steps % Recent(); }
  int64_t OfEpoch(int64_t number) const { return 1 + Recent() + number % Epochs(); }
};

template <class T>
struct Backlog;

// A functor of math/histories.h as a loop.
template <class T>
struct CompiledHistory {
  int size = 0;
  bool is_exact = false;
  // Adds one step to the histories [0, count), and writes their factors.
  void (*advance)(const Backlog<T>&, int64_t count) = nullptr;
  void (*restart)(const Backlog<T>&, int64_t history) = nullptr;
};

// The history of that name; its `advance` is null if there is none.
template <class T>
CompiledHistory<T> FindHistory(const std::string& name);

template <class T>
struct Backlog {
  IdleRows<T> rows;
  int64_t row_count;
  Stamps stamps;
  CompiledHistory<T> form;
  int64_t* header;
  double* histories;  // Field by field.
  T *factors, *epoch_factors;
  // The step's transform, the coefficients of its rule, and the rounding key of its sweep.
  Transform<double> transform;
  double coefficients[kMaxCoefficients];
  uint32_t sweep_key;

  // `Sweep` and `Advance` may run side by side, once the step's own rows are written. `Count` must
  // come last.
  Work Sweep() const;
  Work Advance() const;
  void Count(int64_t calls) const;
};

}  // namespace tso
