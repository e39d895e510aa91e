// The usual case of row_loop.h, with the same results: rows of one tile, with no master copy.
//
// Scattered rows come from memory no faster than the processor can run ahead to ask for them, so
// here the rule is inlined and next to nothing is decided row by row.
#pragma once

#include "tf_sparse_opt/kernels/cpu/elements.h"
#include "tf_sparse_opt/kernels/cpu/gradient.h"
#include "tf_sparse_opt/kernels/cpu/half_rows.h"
#include "tf_sparse_opt/kernels/cpu/table.h"
#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

inline bool ArePlainRows(const Gradient& gradient) {
  return gradient.layout == Layout::kRows && gradient.width <= kTile;
}

template <class T>
const T* SummedRow(const Gradient& gradient, int64_t group, T* buffer) {
  const Line line{0, 0, gradient.width, gradient.starts[group], gradient.starts[group + 1]};
  if constexpr (std::is_same_v<T, float>) {
    if (gradient.dtype != kDtype<T>) return SumHalfRows(gradient, line, buffer), buffer;
  }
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
                     const Table<T> table, int64_t begin, int64_t end, Slots*... slots) {
  constexpr int64_t kRowsAhead = 16 / (1 + sizeof...(Slots));
  constexpr bool kMayBe16Bit = std::is_same_v<T, float>;
  const bool is_16_bit = kMayBe16Bit && table.dtype != kDtype<T>;
  const int width = gradient.width, bytes = width * (is_16_bit ? 2 : sizeof(T));
  const float* const stamps = table.pending != nullptr ? table.pending->stamps : nullptr;
  const auto prefetch = [&](int64_t row) {
    Prefetch(static_cast<const char*>(table.weights) + row * bytes, bytes);
    (Prefetch(slots + row * width, width * sizeof(T)), ...);
    if constexpr (kHasRowSlot<Rule>) __builtin_prefetch(table.row_slot + row);
    if (stamps != nullptr) __builtin_prefetch(stamps + row);
  };
  alignas(64) T sum[kTile], widened[kTile];
  for (int64_t u = begin; u < std::min(begin + kRowsAhead, end); ++u) prefetch(gradient.ids[u]);
  for (int64_t u = begin; u < end; ++u) {
    if (u + kRowsAhead < gradient.groups) prefetch(gradient.ids[u + kRowsAhead]);
    const int64_t row = gradient.ids[u];
    if (stamps != nullptr) table.pending->CatchUp(row, table.stamp);
    const T* g = SummedRow(gradient, u, sum);
    [[maybe_unused]] BFloat16* const halves = static_cast<BFloat16*>(table.weights) + row * width;
    T* w = is_16_bit ? widened : static_cast<T*>(table.weights) + row * width;
    if constexpr (kMayBe16Bit) {
      if (table.dtype == Dtype::kBFloat16) {
#pragma omp simd
        for (int i = 0; i < width; ++i) w[i] = static_cast<float>(halves[i]);
      } else if (is_16_bit)
        Widen(table.dtype, table.weights, row * width, width, w);
    }
    Rule for_row = rule;
    if constexpr (kHasRowSlot<Rule>) {
      alignas(64) T seen[kTile];
      for_row.BeginRow(MeanSquare(SumOfTransformedSquares(transform, width, g, w, seen), width),
                       table.row_slot[row]);
    }
    UpdateElements(for_row, transform, width, w, g, slots + row * width...);
    if constexpr (kMayBe16Bit) {
      const uint32_t counter = table.rounding_key + static_cast<uint32_t>(row * width);
      if (table.dtype == Dtype::kBFloat16 && StoreByCarry(halves, width, w, counter)) continue;
      if (is_16_bit) {
        StoreStochastically(table.dtype, table.weights, row * width, width, w, table.rounding_key);
      }
    }
  }
}

}  // namespace tso
