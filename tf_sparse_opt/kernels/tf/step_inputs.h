// The inputs of TsoApply and TsoMeasure, checked and in the form that the row loop takes.
//
// Both ops serve many variables. The handles of each come in this order: if its steps are deferred,
// the header, stamps, factors, histories and the epoch's factors; then accumulated gradients,
// per-element slots, the per-row slot, the master copy and, last, the weights.
//
// Each has `values` and `numbers`. One with a sparse layout has the outputs of TsoGroup too. If it
// is `accumulated`, only the dtype of its values counts.
#pragma once

#include <cfloat>
#include <cstddef>
#include <deque>

#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/table.h"
#include "tf_sparse_opt/kernels/math/transform.h"
#include "tf_sparse_opt/kernels/tf/dtypes.h"
#include "tf_sparse_opt/kernels/tf/variables.h"

namespace tso {

constexpr int kTransformFields = sizeof(Transform<double>) / sizeof(double);

// One variable of the op, with the positions of its inputs among the op's.
struct Operand : Described {
  explicit Operand(const Described& described) : Described(described) {}

  bool IsDouble(const Call& call) const { return call.Input(values).dtype() == TF_DOUBLE; }

  // Checks and returns the gradient. Unless `whole_rows` is set, a dense gradient is cut into tiles
  // whatever its shape.
  Gradient CheckedGradient(const Call& call, bool whole_rows) const {
    const Tensor given = call.Input(values);
    const std::optional<Dtype> dtype = ToDtype(given.dtype());
    Require(dtype.has_value(), "The gradient of variable '", name, "' has the wrong dtype.");
    Gradient g{layout, *dtype, given.data(), Rows(), Width(), elements, {}, {}, {}, 0, 0, 0, {}};
    Shape expected = shape;
    const Shape actual = given.shape();
    if (layout != Layout::kDense) {
      TakeGroups(call, bagged && !actual.empty() ? actual[0] : -1, g);
      expected[g.IsByColumns()] = g.sources;
    } else if (!whole_rows) {
      g.width = kTile, g.rows = (elements + kTile - 1) / kTile;
    }
    Require(accumulated || actual == expected, "The gradient of variable '", name,
            "' must have shape ", expected, ". Received: ", actual);
    return g;
  }

  // Checks and returns the buffers that the step writes. `variables` begins with the accumulated
  // gradients or, if there are none, with the slots.
  template <class T>
  Table<T> CheckedTable(const Tensor* variables, int slots, bool row_slot) {
    std::vector<void*> buffers;
    const auto next = [&](const Shape& wanted, Dtype* any_dtype = nullptr) {
      const Tensor& variable = variables[buffers.size()];
      const Shape actual = variable.shape();
      Require(actual == wanted, "Variable '", name, "' or one of its slots has shape ", actual,
              " instead of ", wanted);
      const std::optional<Dtype> dtype = ToDtype(variable.dtype());
      Require(dtype && (any_dtype ? ComputesIn<T>(*dtype) : *dtype == kDtype<T>), "Variable '",
              name, "' or one of its slots does not have its gradient's dtype.");
      void* const data = variable.data();
      Require(variable.size() == 0 || std::count(buffers.begin(), buffers.end(), data) == 0,
              "Variable '", name, "' shares its memory with a slot.");
      if (any_dtype) *any_dtype = *dtype;
      if (layout == Layout::kRows) huge_pages.Notice(buffers.size(), data, variable.bytes());
      return buffers.emplace_back(data);
    };
    Table<T> table;
    if (accumulated) table.sums = static_cast<T*>(next(shape));
    table.slot_count = slots;
    for (int s = 0; s < slots; ++s) table.slots[s] = static_cast<T*>(next(shape));
    if (row_slot) table.row_slot = static_cast<T*>(next({Rows()}));
    if (master) table.master = static_cast<T*>(next(shape));
    table.weights = next(shape, &table.dtype);
    return table;
  }

  // The fields of the transform, then the rule's coefficients.
  template <class T>
  std::vector<T> CheckedNumbers(const Call& call, int coefficients) const {
    constexpr int kLimit = offsetof(Transform<double>, limit) / sizeof(double);
    const Tensor given = call.Input(numbers);
    Require(given.size() == kTransformFields + coefficients, "Expected ",
            kTransformFields + coefficients, " numbers. Received: ", given.size());
    const double* const data = given.data<double>();
    std::vector<T> result(data, data + given.size());
    // A graph holds no infinity, so "no limit" arrives as the largest double.
    if (data[kLimit] == DBL_MAX) result[kLimit] = INFINITY;
    return result;
  }

  Layout layout;
  bool bagged, master, accumulated;
  int values, numbers, ids, starts, order, scales;  // `scales` is -1 if there are none.
  HugePages huge_pages;

 private:
  // `bags` is the number of rows of values, or -1 if there is one for each entry.
  void TakeGroups(const Call& call, int64_t bags, Gradient& g) const {
    const Tensor distinct = call.Input(ids), first = call.Input(starts), all = call.Input(order);
    g.ids = distinct.data<int64_t>(), g.starts = first.data<int32_t>();
    g.order = all.data<int32_t>(), g.groups = distinct.size(), g.entries = all.size();
    g.sources = bags >= 0 ? bags : g.entries;
    Require(first.size() == g.groups + 1 && IsGrouping(g, shape[g.IsByColumns()]),
            "The grouped indices of variable '", name, "' are out of range or out of order.");
    if (scales < 0) return;
    const Tensor given = call.Input(scales);
    Require(given.size() == g.entries &&
                given.dtype() == (g.dtype == Dtype::kFloat64 ? TF_DOUBLE : TF_FLOAT),
            "Expected ", g.entries, " scales.");
    g.scales = given.data();
  }
};

inline Layout ParseLayout(const std::string& name) {
  if (name == "dense") return Layout::kDense;
  if (name == "rows") return Layout::kRows;
  if (name == "all_rows") return Layout::kAllRows;
  if (name == "columns") return Layout::kColumns;
  Require(name == "all_columns", "Unknown layout: ", name);
  return Layout::kAllColumns;
}

inline std::deque<Operand> ParseOperands(const Attributes& attributes) {
  const std::vector<std::string> layouts = attributes.Strings("layouts");
  const Shape bagged = ForEachVariable(attributes, "bagged"),
              scaled = ForEachVariable(attributes, "scaled"),
              master = ForEachVariable(attributes, "master"),
              accumulated = ForEachVariable(attributes, "accumulated");
  const int all = bagged.size(), handles = attributes.Int("N"), sparse = attributes.Int("S");
  Require(attributes.Length("layouts") == all && attributes.Length("Tvalues") == all &&
              attributes.Int("V") == all,
          "The inputs do not fit the variables.");
  const int first_ids = handles + 2 * all, first_scales = first_ids + 3 * sparse;
  int ids = first_ids, scales = first_scales;
  std::deque<Operand> operands;
  for (const Described& described : DescribeAll(attributes)) {
    const int i = operands.size();
    Operand& o = operands.emplace_back(described);
    o.layout = ParseLayout(layouts[i]);
    o.bagged = bagged[i], o.master = master[i], o.accumulated = accumulated[i];
    o.values = handles + i, o.numbers = handles + all + i, o.scales = scaled[i] ? scales++ : -1;
    o.ids = ids, o.starts = ids + sparse, o.order = ids + 2 * sparse;
    ids += o.layout != Layout::kDense;
    const bool by_rows = o.layout == Layout::kRows || o.layout == Layout::kAllRows;
    Require(o.layout == Layout::kDense || (by_rows ? !o.shape.empty() : o.shape.size() == 2),
            "Variable '", o.name, "' of shape ", o.shape, " cannot take this sparse gradient.");
    Require(!o.accumulated || o.layout == Layout::kRows, "Accumulated gradients go by rows.");
    Require(!o.bagged || by_rows, "Bags go by rows.");
  }
  Require(ids == first_ids + sparse && scales == first_scales + attributes.Length("Tscales"),
          "The groups or scales do not fit the variables.");
  return operands;
}

// The position of the first input after those of `TSO_STEP_INPUTS`.
inline int InputAfterOperands(const Attributes& attributes) {
  return attributes.Int("N") + 2 * attributes.Int("V") + 3 * attributes.Int("S") +
         attributes.Length("Tscales");
}

#define TSO_STEP_INPUTS                                                                  \
  "variables: N * resource", "values: Tvalues", "numbers: V * double", "ids: S * int64", \
      "starts: S * int32", "order: S * int32", "scales: Tscales"
#define TSO_STEP_ATTRIBUTES                                                                       \
  "N: int >= 0", "V: int >= 1", "S: int >= 0", "Tvalues: list(type)", "Tscales: list(type) >= 0", \
      TSO_MANY_VARIABLES, "layouts: list(string)", "bagged: list(int)", "scaled: list(int)",      \
      "master: list(int)", "accumulated: list(int)", "gathered: bool"

}  // namespace tso
