// Checks and takes a table, and the variables that hold its pending steps.
//
// An op gets those as the header, the stamps and the factors, and then slots. The table comes last.
#pragma once

#include <string>
#include <string_view>

#include "tf_sparse_opt/kernels/cpu/backlog.h"
#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/tf/dtypes.h"
#include "tf_sparse_opt/kernels/tf/variables.h"

namespace tso {

enum PendingInput { kHeader, kStamps, kFactors, kFirstSlot };
// The roles of the slots that a read needs, and all of them, as in math/idle_rules.h.
constexpr std::string_view kMovingRoles = "mvr", kRoles = "mvrun";

template <class T>
constexpr TF_DataType kTfDtype = sizeof(T) == sizeof(float) ? TF_FLOAT : TF_DOUBLE;

// Checks a variable's shape and dtype, and returns its buffer. Unless `needed`, the variable may
// instead have a single row, which means that it is not in use; the result is then null.
template <class T>
T* Buffer(const Tensor& variable, const Shape& shape, bool needed, const std::string& name) {
  Shape unused = shape;
  unused[0] = 1;
  const Shape actual = variable.shape();
  Require((actual == shape || (!needed && actual == unused)) && variable.dtype() == kTfDtype<T>,
          "Variable '", name, "' or one of its slots has the wrong shape or dtype.");
  return actual == shape ? variable.data<T>() : nullptr;
}

template <class T>
IdleRows<T> TakeWeights(const Tensor& weights, const Described& table) {
  const std::optional<Dtype> dtype = ToDtype(weights.dtype());
  Require(weights.shape() == table.shape && dtype && ComputesIn<T>(*dtype), "Variable '",
          table.name, "' has the wrong shape or dtype.");
  return {*dtype, weights.data(), table.Width()};
}

inline int64_t* TakeHeader(const Tensor* pending, const Described& table) {
  const Tensor& header = pending[kHeader];
  Require(header.dtype() == TF_INT64 && header.size() >= kHeaderEntries &&
              header.data<int64_t>()[kSteps] >= 0 && header.data<int64_t>()[kSteps] < INT64_MAX / 2,
          "The pending steps of variable '", table.name, "' have no valid header.");
  return header.data<int64_t>();
}

// Checks the variables of the pending steps, and enters them in `rows`. `roles` has a letter for
// each of `slots`, or "-" for one that idle steps leave alone. Leaves `rows.stamps` null if nothing
// can be pending.
template <class T>
void TakePending(const Tensor* pending, const Tensor* slots, std::string_view roles,
                 const Described& table, IdleRows<T>& rows) {
  const Shape one_each = {table.Rows()};
  rows.stamps = Buffer<float>(pending[kStamps], one_each, false, table.name);
  if (rows.stamps == nullptr) return;
  const std::pair<char, T**> places[] = {
      {'m', &rows.m}, {'v', &rows.v}, {'u', &rows.u}, {'n', &rows.mean}, {'r', &rows.row_v}};
  std::string form;
  for (const auto& [role, slot] : places) {
    const size_t place = roles.find(role);
    if (place == roles.npos) continue;
    *slot = Buffer<T>(slots[place], role == 'r' ? one_each : table.shape, false, table.name);
    if (*slot == nullptr || role == 'r') continue;
    rows.slots[rows.slot_count++] = *slot;
    form += role;
  }
  rows.move = FindIdleRule<T>(form);
  Require(rows.move != nullptr, "No closed form has the slots '", form, "'.");
  rows.histories = std::max<int64_t>(pending[kFactors].size() / rows.kFactors, 1);
  rows.factors = Buffer<T>(pending[kFactors], {rows.histories, rows.kFactors}, true, table.name);
}

// The table of a read, which is the only variable or follows those of its pending steps.
// `stamps` stays null unless steps are pending.
template <class T>
IdleRows<T> TakeTable(const std::vector<Tensor>& variables, const Described& table) {
  Require(variables.size() == 1 || variables.size() == kFirstSlot + kMovingRoles.size() + 1,
          "Variable '", table.name, "' lacks some of the variables of its pending steps.");
  IdleRows<T> rows = TakeWeights<T>(variables.back(), table);
  if (variables.size() > 1 && TakeHeader(variables.data(), table)[kSteps] != 0) {
    TakePending(variables.data(), &variables[kFirstSlot], kMovingRoles, table, rows);
  }
  return rows;
}

inline Stamps CheckedStamps(int64_t epoch, int64_t histories) {
  const Stamps stamps{epoch, histories};
  Require(epoch > 0 && epoch < histories && stamps.Epochs() >= 2 && histories < 1 << 22,
          "An epoch of ", epoch, " steps does not fit ", histories, " histories.");
  return stamps;
}

}  // namespace tso
