// TsoApply and TsoMeasure: check their inputs, then hand them to the row loop.
//
// Both take variables in this order: stamps, accumulated gradients, per-element slots, the per-row
// slot, the master copy and, last, the weights. TsoMeasure takes no slots, and no variables at all
// without `l2` or `accumulated`. With `accumulated`, only the dtype of the values counts.
//
// `extras` ends the inputs: the scales of a gradient of bags, if `scaled`; then, if the rows have
// pending steps, their factors and new stamp. `pending` has a letter for each slot (see pending.h).
#include <cfloat>
#include <cstddef>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/step.h"
#include "tf_sparse_opt/kernels/tf/dtypes.h"
#include "tf_sparse_opt/kernels/tf/pending.h"

namespace tso {
namespace {

// The inputs that follow the variables.
enum Input { kValues, kIds, kStarts, kOrder, kNumbers, kEnabled, kRoundingKey, kExtras };

constexpr int kTransformFields = sizeof(Transform<double>) / sizeof(double);
constexpr int kLimitField = offsetof(Transform<double>, limit) / sizeof(double);

Layout ParseLayout(const std::string& name) {
  if (name == "dense") return Layout::kDense;
  if (name == "rows") return Layout::kRows;
  if (name == "all_rows") return Layout::kAllRows;
  if (name == "columns") return Layout::kColumns;
  Require(name == "all_columns", "Unknown layout: ", name);
  return Layout::kAllColumns;
}

class StepOp {
 protected:
  // `extras` is the place of that input after the variables.
  StepOp(const Attributes& attributes, int extras)
      : name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        layout_(ParseLayout(attributes.String("layout"))),
        axis_(layout_ == Layout::kColumns || layout_ == Layout::kAllColumns),
        variables_(attributes.Int("N")),
        extras_(variables_ + extras),
        bagged_(attributes.Bool("bagged")),
        scaled_(attributes.Bool("scaled")),
        master_(attributes.Bool("master")),
        accumulated_(attributes.Bool("accumulated")),
        sparse_(attributes.Bool("gathered") || layout_ != Layout::kDense),
        threads_(std::min<int64_t>(attributes.Int("threads"), kMostThreads)) {
    Require(layout_ == Layout::kDense || (axis_ == 0 ? !shape_.empty() : shape_.size() == 2),
            "Variable '", name_, "' of shape ", shape_, " cannot take this sparse gradient.");
    Require(!accumulated_ || layout_ == Layout::kRows, "Accumulated gradients go by rows.");
    Require(!bagged_ || (axis_ == 0 && layout_ != Layout::kDense), "Bags go by rows.");
    Require(attributes.Length("Textras") >= scaled_, "The scales are missing.");
    for (int64_t size : shape_) {
      Require(size >= 0 && !__builtin_mul_overflow(elements_, size, &elements_),
              "Not a valid shape: ", shape_);
    }
  }

  // Unless `whole_rows`, a dense gradient is cut into tiles whatever its shape.
  Gradient CheckedGradient(const Call& call, bool whole_rows) const {
    const Tensor values = call.Input(variables_ + kValues), ids = call.Input(variables_ + kIds),
                 starts = call.Input(variables_ + kStarts), order = call.Input(variables_ + kOrder);
    Shape expected = shape_;
    int64_t sources = order.size();
    if (bagged_ && !values.shape().empty()) sources = values.shape()[0];
    if (layout_ != Layout::kDense) expected[axis_] = sources;
    Require(accumulated_ || values.shape() == expected, "The gradient of variable '", name_,
            "' must have shape ", expected, ". Received: ", values.shape());

    int64_t rows = Rows(), width = rows == 0 ? 0 : elements_ / rows;
    if (layout_ == Layout::kDense && !whole_rows) {
      width = kTile;
      rows = (elements_ + kTile - 1) / kTile;
    }
    const Gradient gradient{layout_,
                            ToDtype(values.dtype()).value(),
                            values.data(),
                            rows,
                            width,
                            elements_,
                            ids.data<int64_t>(),
                            starts.data<int32_t>(),
                            order.data<int32_t>(),
                            ids.size(),
                            order.size(),
                            sources,
                            scaled_ ? CheckedScales(call, values, order.size()) : nullptr};
    if (layout_ != Layout::kDense) {
      Require(starts.size() == ids.size() + 1 && IsGrouping(gradient, shape_[axis_]),
              "The grouped indices of variable '", name_, "' are out of range or out of order.");
    }
    return gradient;
  }

  template <class T>
  Table<T> CheckedTable(Call& call, int slots, bool row_slot, bool stamps = false) {
    const int expected = stamps + accumulated_ + slots + row_slot + master_ + 1;
    Require(variables_ == expected, "Expected ", expected, " variables for '", name_,
            "'. Received: ", variables_);
    const std::vector<Tensor>& variables = call.Variables(variables_, sparse_);
    std::vector<void*> buffers;
    const auto next = [&](const Shape& shape, Dtype* any_dtype = nullptr) {
      const int input = stamps + buffers.size();
      const Tensor& variable = variables[input];
      Require(variable.shape() == shape, "Variable '", name_, "' or one of its slots has shape ",
              variable.shape(), " instead of ", shape);
      const std::optional<Dtype> dtype = ToDtype(variable.dtype());
      Require(dtype && (any_dtype ? ComputesIn<T>(*dtype) : *dtype == kDtype<T>), "Variable '",
              name_, "' or one of its slots does not have its gradient's dtype.");
      Require(
          variable.size() == 0 || std::count(buffers.begin(), buffers.end(), variable.data()) == 0,
          "Variable '", name_, "' shares its memory with a slot.");
      if (any_dtype) *any_dtype = *dtype;
      if (layout_ == Layout::kRows) huge_pages_.Notice(input, variable.data(), variable.bytes());
      return buffers.emplace_back(variable.data());
    };
    Table<T> table;
    if (accumulated_) table.sums = static_cast<T*>(next(shape_));
    table.slot_count = slots;
    for (int s = 0; s < slots; ++s) table.slots[s] = static_cast<T*>(next(shape_));
    if (row_slot) table.row_slot = static_cast<T*>(next({Rows()}));
    if (master_) table.master = static_cast<T*>(next(shape_));
    table.weights = next(shape_, &table.dtype);
    return table;
  }

  // The fields of the transform, then the rule's coefficients.
  template <class T>
  std::vector<T> CheckedNumbers(const Call& call, int coefficients) const {
    const Tensor numbers = call.Input(variables_ + kNumbers);
    Require(numbers.size() == kTransformFields + coefficients, "Expected ",
            kTransformFields + coefficients, " numbers. Received: ", numbers.size());
    std::vector<T> result(numbers.data<double>(), numbers.data<double>() + numbers.size());
    // A graph holds no infinity, so "no limit" arrives as the largest double.
    if (numbers.data<double>()[kLimitField] == DBL_MAX) result[kLimitField] = INFINITY;
    return result;
  }

  bool IsDouble(const Call& call) const {
    return call.Input(variables_ + kValues).dtype() == TF_DOUBLE;
  }

  const std::string name_;
  const Shape shape_;
  const Layout layout_;
  const int axis_, variables_, extras_;
  const bool bagged_, scaled_, master_, accumulated_, sparse_;
  const int threads_;

 private:
  const void* CheckedScales(const Call& call, const Tensor& values, int64_t count) const {
    const Tensor scales = call.Input(extras_);
    const TF_DataType dtype = values.dtype() == TF_DOUBLE ? TF_DOUBLE : TF_FLOAT;
    Require(scales.size() == count && scales.dtype() == dtype, "Expected ", count, " scales.");
    return scales.data();
  }

  int64_t Rows() const { return shape_.empty() ? 1 : shape_[0]; }

  int64_t elements_ = 1;
  HugePages huge_pages_;
};

class ApplyOp : StepOp {
 public:
  explicit ApplyOp(const Attributes& attributes)
      : StepOp(attributes, kExtras),
        pending_(attributes.String("pending")),
        float_rule_(FindRule<float>(attributes.String("rule"))),
        double_rule_(FindRule<double>(attributes.String("rule"))) {
    Require(float_rule_.update != nullptr, "No fused kernel is called '", attributes.String("rule"),
            "'. Install the package again to rebuild its kernels.");
    Require(pending_.empty() ||
                (layout_ == Layout::kRows && attributes.Length("Textras") == scaled_ + 2),
            "Only rows can have pending steps, and they need factors and a stamp.");
  }

  void Compute(Call& call) {
    if (!call.Input(variables_ + kEnabled).scalar<bool>()) return;
    IsDouble(call) ? Apply(call, double_rule_) : Apply(call, float_rule_);
  }

 private:
  template <class T>
  void Apply(Call& call, const CompiledRule<T>& rule) {
    const bool row_slot = rule.begin_row != nullptr;
    const Gradient gradient = CheckedGradient(call, row_slot);
    const std::vector<T> numbers = CheckedNumbers<T>(call, rule.coefficients);
    Table<T> table = CheckedTable<T>(call, rule.slots, row_slot, !pending_.empty());
    table.rounding_key = call.Input(variables_ + kRoundingKey).scalar<uint32_t>();
    IdleRows<T> pending{};
    CompiledIdleRule<T> pending_rule;
    if (!pending_.empty()) {
      const std::vector<Tensor>& variables = call.buffers();
      pending_rule = TakePending(variables, 0, pending_, call.Input(extras_ + scaled_), shape_,
                                 name_, pending);
      TakeWeights(variables.back(), shape_, name_, pending);
      pending.rounding_key = Mix(~table.rounding_key);  // The same bits twice would give a bias.
      pending.stamp = call.Input(extras_ + scaled_ + 1).scalar<float>();
      pending.ids = gradient.ids, pending.count = gradient.groups;
    }
    ApplyGradient(gradient, table, FromCoefficients<Transform<T>>(numbers.data()), rule,
                  numbers.data() + kTransformFields, pending_rule, pending, threads_);
  }

  const std::string pending_;
  const CompiledRule<float> float_rule_;
  const CompiledRule<double> double_rule_;
};

class MeasureOp : StepOp {
 public:
  explicit MeasureOp(const Attributes& attributes) : StepOp(attributes, kNumbers + 1) {}

  void Compute(Call& call) {
    const double sum = IsDouble(call) ? Measure<double>(call) : Measure<float>(call);
    *call.Output(0, TF_DOUBLE, {}).data<double>() = sum;
  }

 private:
  template <class T>
  double Measure(Call& call) {
    const Gradient gradient = CheckedGradient(call, /*whole_rows=*/false);
    const auto transform = FromCoefficients<Transform<T>>(CheckedNumbers<T>(call, 0).data());
    const Table<T> table =
        transform.l2 != 0 || accumulated_ ? CheckedTable<T>(call, 0, false) : Table<T>();
    return MeasureGradient(gradient, table, transform, threads_);
  }
};

}  // namespace

#define TSO_STEP_INPUTS                                                                  \
  "variables: N * resource", "values: T", "ids: int64", "starts: int32", "order: int32", \
      "numbers: double"
#define TSO_STEP_ATTRIBUTES                                                            \
  "N: int >= 0", "T: {half, bfloat16, float, double}", "variable_name: string",        \
      "variable_shape: list(int)", "layout: string", "master: bool", "gathered: bool", \
      "threads: int >= 0", "accumulated: bool = false", "bagged: bool = false",        \
      "scaled: bool = false", "Textras: list(type) >= 0"

void RegisterStepOps() {
  Register<ApplyOp>("TsoApply", /*stateful=*/true,
                    {TSO_STEP_INPUTS, "enabled: bool", "rounding_key: uint32", "extras: Textras"},
                    {}, {TSO_STEP_ATTRIBUTES, "rule: string", "pending: string = ''"});
  Register<MeasureOp>("TsoMeasure", /*stateful=*/false, {TSO_STEP_INPUTS, "extras: Textras"},
                      {"square_sum: double"}, {TSO_STEP_ATTRIBUTES});
}

}  // namespace tso
