// Checks and takes the variables and factors that hold a table's pending steps.
#pragma once

#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/tf/dtypes.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {

// The buffer of a variable of that shape. Unless `needed`, null if it has one row and is not in
// use.
template <class T>
T* Buffer(const Tensor& variable, const Shape& shape, bool needed, const std::string& name) {
  Shape unused = shape;
  unused[0] = 1;
  const Shape actual = variable.shape();
  Require((actual == shape || (!needed && actual == unused)) &&
              variable.dtype() == (sizeof(T) == sizeof(float) ? TF_FLOAT : TF_DOUBLE),
          "Variable '", name, "' or one of its slots has the wrong shape or dtype.");
  return actual == shape ? variable.data<T>() : nullptr;
}

// Takes the weights: the table, or rows gathered from it.
template <class T>
void TakeWeights(const Tensor& weights, const Shape& shape, const std::string& name,
                 IdleRows<T>& rows) {
  const std::optional<Dtype> dtype = ToDtype(weights.dtype());
  Require(weights.shape() == shape && dtype && ComputesIn<T>(*dtype), "Variable '", name,
          "' or one of its slots has the wrong shape or dtype.");
  rows.dtype = *dtype, rows.weights = weights.data();
}

// Takes the stamps, which are `variables[stamps]`, and the slots that follow them. `roles` has a
// letter for each, as in math/idle_rules.h, or "-" for one that idle steps leave alone. Leaves
// `rows.stamps` null if nothing can be pending.
template <class T>
CompiledIdleRule<T> TakePending(const std::vector<Tensor>& variables, int stamps,
                                const std::string& roles, const Tensor& factors, const Shape& shape,
                                const std::string& name, IdleRows<T>& rows) {
  Require(!shape.empty() && stamps + roles.size() < variables.size(), "Variable '", name,
          "' lacks rows or slots.");
  rows.stamps = Buffer<float>(variables[stamps], {shape[0]}, false, name);
  if (rows.stamps == nullptr) return {};
  std::string form;
  for (const char role : std::string("mvunr")) {
    const size_t place = roles.find(role);
    if (place == std::string::npos) continue;
    const Tensor& slot = variables[stamps + 1 + place];
    if (role == 'r') {
      rows.row_slot = Buffer<T>(slot, {shape[0]}, false, name);
    } else if (T* buffer = Buffer<T>(slot, shape, false, name)) {
      rows.slots[form.size()] = buffer;
      form += role;
    }
  }
  const CompiledIdleRule<T> rule = FindIdleRule<T>(form);
  Require(rule.catch_up != nullptr, "No closed form has the slots '", form, "'.");
  rows.histories = factors.size() / rule.factors;
  Require(rows.histories > 0 && factors.shape() == Shape{rows.histories, rule.factors} &&
              tf.DataTypeSize(factors.dtype()) == sizeof(T),
          "The factors of variable '", name, "' have the wrong shape or dtype.");
  rows.factors = factors.data<T>();
  rows.width = std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies<>());
  return rule;
}

}  // namespace tso
