// The loop for any layout and dtype: for each line, sum its gradient, then update or measure it.
#pragma once

#include <algorithm>
#include <type_traits>

#include "tf_sparse_opt/kernels/cpu/column_sums.h"
#include "tf_sparse_opt/kernels/cpu/compiled_rule.h"
#include "tf_sparse_opt/kernels/cpu/gradient.h"
#include "tf_sparse_opt/kernels/cpu/plain_rows.h"
#include "tf_sparse_opt/kernels/cpu/table.h"
#include "tf_sparse_opt/kernels/math/half.h"

namespace tso {

// Carries out one task of a step, on one thread.
template <class T>
class RowLoop {
 public:
  RowLoop(const Gradient& gradient, const Table<T>& table, const Transform<T>& transform,
          T* scratch)
      : gradient_(gradient), table_(table), transform_(transform), columns_(gradient_, scratch) {}

  void Update(int64_t begin, int64_t end, const CompiledRule<T>& rule, const T* coefficients) {
    if (plain_ && table_.master == nullptr) {
      return rule.update_plain_rows(coefficients, transform_, gradient_, table_, begin, end);
    }
    const auto prefetch = [&](int64_t row) { PrefetchRow(row); };
    gradient_.ForEachLine(begin, end, prefetch, [&](const Line& line) {
      if (table_.pending != nullptr) table_.pending->CatchUp(line.row, table_.stamp);
      T row_coefficients[kMaxCoefficients];
      const T* summed = nullptr;
      if (rule.begin_row != nullptr) {
        double squares = 0;
        ForEachTile(line, [&](const Tile& t) { squares += SquareSum(t, summed = Summed(t)); });
        rule.begin_row(coefficients, MeanSquare(squares, gradient_.width),
                       table_.row_slot[line.row], row_coefficients);
        if (line.length > kTile) summed = nullptr;
      }
      ForEachTile(line, [&](const Tile& tile) {
        const T* g = summed != nullptr ? summed : Summed(tile);
        T* w = OpenWeights(tile);
        T* slots[kMaxSlots];
        for (int s = 0; s < table_.slot_count; ++s)
          slots[s] = Open(table_.slots[s], tile, slots_[s]);
        rule.update(rule.begin_row != nullptr ? row_coefficients : coefficients, transform_, w, g,
                    slots, tile.size);
        for (int s = 0; s < table_.slot_count; ++s) Close(table_.slots[s], tile, slots[s]);
        CloseWeights(tile, w);
        if (table_.sums != nullptr) std::fill_n(table_.sums + tile.Offset(0), tile.size, T(0));
      });
    });
  }

  // The sum of squares of the gradient as a rule would see it.
  double Measure(int64_t begin, int64_t end) {
    if (plain_ && transform_.KeepsGradient()) {
      return MeasurePlainRows<T>(gradient_, begin, end);
    }
    double squares = 0;
    const auto prefetch = [&](int64_t row) {
      if (table_.weights != nullptr) PrefetchRow(row);
    };
    gradient_.ForEachLine(begin, end, prefetch, [&](const Line& line) {
      ForEachTile(line, [&](const Tile& tile) { squares += SquareSum(tile, Summed(tile)); });
    });
    return squares;
  }

 private:
  struct Tile {
    const Line& line;
    int64_t begin;
    int size;
    const int64_t* columns;  // Where its elements lie in the row; null if side by side.

    int64_t Offset(int i) const { return line.offset + (columns ? columns[i] : begin + i); }
  };

  template <class Visit>
  void ForEachTile(const Line& line, const Visit& visit) const {
    for (int64_t begin = 0; begin < line.length; begin += kTile) {
      visit(Tile{line, begin, static_cast<int>(std::min<int64_t>(kTile, line.length - begin)),
                 gradient_.layout == Layout::kColumns ? gradient_.ids + begin : nullptr});
    }
  }

  const T* Summed(const Tile& tile) {
    if (table_.sums != nullptr) return table_.sums + tile.Offset(0);
    if (gradient_.IsByColumns()) return columns_.Load(tile.line, tile.begin, tile.size, g_);
    return gradient_.Load(tile.line, tile.begin, tile.size, g_);
  }

  void PrefetchRow(int64_t row) const {
    const int64_t width = gradient_.width;
    const auto fetch = [&](const auto* data) {
      Prefetch(data + row * width, width * sizeof *data);
    };
    WithType<T>(table_.dtype, table_.weights, fetch);
    for (int s = 0; s < table_.slot_count; ++s) fetch(table_.slots[s]);
    if (table_.master != nullptr) fetch(table_.master);
    if (table_.sums != nullptr) fetch(table_.sums);
    if (table_.row_slot != nullptr) Prefetch(table_.row_slot + row, sizeof(T));
    if (table_.pending != nullptr) Prefetch(table_.pending->stamps + row, 1);
  }

  // Open gives a tile's elements side by side: in place, or copied to `buffer` until Close.
  template <class E>
  static E* Open(E* data, const Tile& tile, E* buffer) {
    if (tile.columns == nullptr) return data + tile.Offset(0);
    constexpr int kColumnsAhead = 64;
    const int64_t last = tile.line.length - tile.begin - 1;
    for (int i = 0; i < tile.size; ++i) {
      __builtin_prefetch(data + tile.Offset(std::min<int64_t>(i + kColumnsAhead, last)));
      buffer[i] = data[tile.Offset(i)];
    }
    return buffer;
  }

  template <class E>
  static void Close(E* data, const Tile& tile, const E* opened) {
    if (tile.columns == nullptr) return;
    for (int i = 0; i < tile.size; ++i) data[tile.Offset(i)] = opened[i];
  }

  T* OpenWeights(const Tile& tile) {
    return WithType<T>(table_.dtype, table_.weights, [&](auto* data) -> T* {
      using Stored = std::remove_pointer_t<decltype(data)>;
      if constexpr (std::is_same_v<Stored, T>) {
        return Open(data, tile, w_);
      } else {
        Stored buffer[kTile];
        const Stored* stored = Open(data, tile, buffer);
        if (table_.master == nullptr) {
          for (int i = 0; i < tile.size; ++i) w_[i] = static_cast<T>(stored[i]);
          return w_;
        }
        const T* master = Open(table_.master, tile, w_);
        for (int i = 0; i < tile.size; ++i) {
          w_[i] = WithMaster<Stored>(static_cast<T>(stored[i]), master[i]);
        }
        return w_;
      }
    });
  }

  void CloseWeights(const Tile& tile, const T* w) {
    WithType<T>(table_.dtype, table_.weights, [&](auto* data) {
      using Stored = std::remove_pointer_t<decltype(data)>;
      if constexpr (std::is_same_v<Stored, T>) {
        Close(data, tile, w);
      } else if (table_.master != nullptr) {
        for (int i = 0; i < tile.size; ++i) table_.master[tile.Offset(i)] = w[i];
        for (int i = 0; i < tile.size; ++i) data[tile.Offset(i)] = Stored::Nearest(w[i]);
      } else if (tile.columns == nullptr) {
        StoreStochastically(table_.dtype, data, tile.Offset(0), tile.size, w, table_.rounding_key);
      } else {
        for (int i = 0; i < tile.size; ++i) {
          const uint32_t counter = table_.rounding_key + static_cast<uint32_t>(tile.Offset(i));
          data[tile.Offset(i)] = RoundStochastically<Stored>(w[i], counter);
        }
      }
    });
  }

  double SquareSum(const Tile& tile, const T* g) {
    const T* w = transform_.l2 != 0 ? OpenWeights(tile) : nullptr;
    return SumOfTransformedSquares(transform_, tile.size, g, w, seen_);
  }

  const Gradient gradient_;
  const Table<T> table_;
  const Transform<T> transform_;
  ColumnSums<T> columns_;
  const bool plain_ = ArePlainRows(gradient_) && table_.sums == nullptr;
  alignas(64) T g_[kTile], w_[kTile], seen_[kTile], slots_[kMaxSlots][kTile];
};

}  // namespace tso
