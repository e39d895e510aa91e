// The usual case of row_loop.h, with the same results: rows of one tile, in the arithmetic's type.
//
// Scattered rows come from memory no faster than the processor can run ahead to ask for them, so
// here the rule is inlined and next to nothing is decided row by row.
#pragma once

#include "tf_sparse_opt/kernels/cpu/elements.h"
#include "tf_sparse_opt/kernels/cpu/gradient.h"
#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

template <class T>
bool ArePlainRows(const Gradient& gradient) {
  return gradient.layout == Layout::kRows && gradient.dtype == kDtype<T> && gradient.width <= kTile;
}

template <class T>
const T* SummedRow(const Gradient& gradient, int64_t group, T* buffer) {
  const Line line{0, 0, gradient.width, gradient.starts[group], gradient.starts[group + 1]};
  return gradient.SumRows(static_cast<const T*>(gradient.values), line, line.length, buffer);
}

template <class T>
double MeasurePlainRows(const Gradient gradient, int64_t begin, int64_t end) {
  alignas(64) T sum[kTile];
  double squares = 0;
  for (int64_t u = begin; u < end; ++u) {
    squares += SumOfSquares(SummedRow(gradient, u, sum), gradient.width);
  }
  return squares;
}

template <class Rule, class T, class... Slots>
void UpdatePlainRows(const Rule rule, const Transform<T> transform, const Gradient gradient,
                     [[maybe_unused]] T* row_slot, int64_t begin, int64_t end, T* weights,
                     Slots*... slots) {
  constexpr int64_t kRowsAhead = 16 / (1 + sizeof...(Slots));
  const int width = gradient.width;
  const auto prefetch = [&](int64_t row) {
    Prefetch(weights + row * width, width * sizeof(T));
    (Prefetch(slots + row * width, width * sizeof(T)), ...);
    if constexpr (kHasRowSlot<Rule>) Prefetch(row_slot + row, sizeof(T));
  };
  alignas(64) T sum[kTile];
  for (int64_t u = begin; u < std::min(begin + kRowsAhead, end); ++u) prefetch(gradient.ids[u]);
  for (int64_t u = begin; u < end; ++u) {
    if (u + kRowsAhead < gradient.groups) prefetch(gradient.ids[u + kRowsAhead]);
    const int64_t row = gradient.ids[u];
    const T* g = SummedRow(gradient, u, sum);
    T* w = weights + row * width;
    Rule for_row = rule;
    if constexpr (kHasRowSlot<Rule>) {
      alignas(64) T seen[kTile];
      for_row.BeginRow(MeanSquare(SumOfTransformedSquares(transform, width, g, w, seen), width),
                       row_slot[row]);
    }
    UpdateElements(for_row, transform, width, w, g, slots + row * width...);
  }
}

}  // namespace tso
