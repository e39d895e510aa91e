// TsoApply and TsoMeasure: check the inputs of all their variables, then hand them to the row loop.
//
// See step_inputs.h. The variables of one op are all `gathered`, which is read by rows, or none is.
// TsoMeasure takes no slots, and without `l2` or accumulated gradients no handles at all.
//
// TsoApply does the whole step of a variable that is `deferred`. `roles` has a letter for each
// slot (see pending.h), and `history` names a functor of math/histories.h.
#include <numeric>
#include <tuple>

#include "tf_sparse_opt/kernels/cpu/backlog.h"
#include "tf_sparse_opt/kernels/cpu/step.h"
#include "tf_sparse_opt/kernels/tf/pending.h"
#include "tf_sparse_opt/kernels/tf/step_inputs.h"

namespace tso {
namespace {

// The handles of a backlog, after those of `PendingInput`.
enum { kHistories = kFirstSlot, kEpochFactors, kBacklogHandles };

class StepOp {
 protected:
  explicit StepOp(const Attributes& attributes)
      : operands_(ParseOperands(attributes)),
        handles_(attributes.Int("N")),
        threads_(Threads(attributes)),
        gathered_(attributes.Bool("gathered")) {}

  std::deque<Operand> operands_;
  const int handles_, threads_;
  const bool gathered_;
};

class ApplyOp : StepOp {
 public:
  explicit ApplyOp(const Attributes& attributes)
      : StepOp(attributes),
        enabled_(InputAfterOperands(attributes)),
        seeds_(ForEachVariable(attributes, "seeds")),
        deferred_(ForEachVariable(attributes, "deferred")),
        roles_(attributes.String("roles")),
        epoch_(attributes.Int("epoch")),
        sweep_seed_(attributes.Int("sweep_seed")),
        rules_(FindRule<float>(attributes.String("rule")),
               FindRule<double>(attributes.String("rule"))),
        histories_(FindHistory<float>(attributes.String("history")),
                   FindHistory<double>(attributes.String("history"))) {
    const CompiledRule<float>& rule = std::get<0>(rules_);
    Require(rule.update != nullptr, "No fused kernel is called '", attributes.String("rule"),
            "'. Install the package again to rebuild its kernels.");
    const size_t slots = rule.slots + (rule.begin_row != nullptr);
    int expected = 0;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& o = operands_[i];
      Require(!deferred_[i] || (o.layout == Layout::kRows && !o.master && roles_.size() == slots &&
                                std::get<0>(histories_).advance != nullptr),
              "Only rows can be deferred, and they need a history and a role for each slot.");
      first_handles_.push_back(expected);
      expected += (deferred_[i] ? kBacklogHandles : 0) + o.accumulated + slots + o.master + 1;
    }
    Require(handles_ == expected, "Expected ", expected, " variables. Received: ", handles_);
  }

  void Compute(Call& call) {
    if (!call.Input(enabled_).scalar<bool>()) return;
    Plan plan;
    plan.calls = call.Input(enabled_ + 1).scalar<int64_t>();
    const std::vector<Tensor>& variables = call.Variables(handles_, gathered_);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Tensor* own = &variables[first_handles_[i]];
      operands_[i].IsDouble(call) ? Add<double>(call, i, own, plan)
                                  : Add<float>(call, i, own, plan);
    }
    Run(plan.updates, threads_);
    Run(plan.afterwards, threads_);
    for (const auto& backlog : std::get<0>(plan.backlogs)) backlog.Count(plan.calls);
    for (const auto& backlog : std::get<1>(plan.backlogs)) backlog.Count(plan.calls);
  }

 private:
  // The writes of the op, which are collected while its inputs are checked.
  struct Plan {
    int64_t calls;
    std::vector<Work> updates, afterwards;
    std::tuple<std::deque<Backlog<float>>, std::deque<Backlog<double>>> backlogs;
  };

  template <class T>
  void Add(const Call& call, int i, const Tensor* variables, Plan& plan) {
    Operand& operand = operands_[i];
    const auto& rule = std::get<CompiledRule<T>>(rules_);
    const bool row_slot = rule.begin_row != nullptr;
    const Gradient gradient = operand.CheckedGradient(call, row_slot);
    const std::vector<T> numbers = operand.CheckedNumbers<T>(call, rule.coefficients);
    const Tensor* own = variables + (deferred_[i] ? kBacklogHandles : 0);
    Table<T> table = operand.CheckedTable<T>(own, rule.slots, row_slot);
    table.rounding_key = RoundingKey(plan.calls, seeds_[i]);
    if (deferred_[i]) {
      auto& backlog = std::get<std::deque<Backlog<T>>>(plan.backlogs).emplace_back();
      backlog.rows = {table.dtype, table.weights, operand.Width()};
      backlog.rows.rounding_key = Mix(~table.rounding_key);  // The same bits twice give a bias.
      TakeBacklog(variables, own + operand.accumulated, operand, backlog);
      const std::vector<double> exact = operand.CheckedNumbers<double>(call, rule.coefficients);
      backlog.transform = FromCoefficients<Transform<double>>(exact.data());
      std::copy(exact.begin() + kTransformFields, exact.end(), backlog.coefficients);
      operand.huge_pages.Notice(HugePages::kMostInputs - 1, backlog.rows.stamps,
                                variables[kStamps].bytes());
      table.pending = &backlog.rows;
      table.stamp = backlog.stamps.OfStep(backlog.header[kSteps] + 1);
      plan.afterwards.push_back(backlog.Advance());
      plan.afterwards.push_back(backlog.Sweep());
    }
    plan.updates.push_back(ApplyGradient(gradient, table,
                                         FromCoefficients<Transform<T>>(numbers.data()), rule,
                                         {numbers.begin() + kTransformFields, numbers.end()}));
  }

  template <class T>
  void TakeBacklog(const Tensor* variables, const Tensor* slots, const Described& table,
                   Backlog<T>& backlog) const {
    TakePending(variables, slots, roles_, table, backlog.rows);
    Require(backlog.rows.stamps != nullptr, "Variable '", table.name, "' has no stamps.");
    const int64_t count = backlog.rows.histories;
    const Shape of_factors = {count, backlog.rows.kFactors};
    backlog.row_count = table.Rows();
    backlog.stamps = CheckedStamps(epoch_, count);
    backlog.form = std::get<CompiledHistory<T>>(histories_);
    backlog.header = TakeHeader(variables, table);
    backlog.histories =
        Buffer<double>(variables[kHistories], {backlog.form.size, count}, true, table.name);
    backlog.factors = variables[kFactors].data<T>();
    backlog.epoch_factors = Buffer<T>(variables[kEpochFactors], of_factors, true, table.name);
    backlog.sweep_key = RoundingKey(backlog.header[kLastStep], sweep_seed_);
  }

  const int enabled_;
  const Shape seeds_, deferred_;
  const std::string roles_;
  const int64_t epoch_, sweep_seed_;
  const std::tuple<CompiledRule<float>, CompiledRule<double>> rules_;
  const std::tuple<CompiledHistory<float>, CompiledHistory<double>> histories_;
  std::vector<int> first_handles_;
};

class MeasureOp : StepOp {
 public:
  explicit MeasureOp(const Attributes& attributes) : StepOp(attributes) {
    int expected = 0;
    for (const Operand& operand : operands_) expected += Handles(operand);
    Require(handles_ == 0 || handles_ == expected, "Expected ", expected,
            " variables. Received: ", handles_);
  }

  void Compute(Call& call) {
    const Tensor* variables = handles_ ? call.Variables(handles_, gathered_).data() : nullptr;
    std::vector<std::vector<double>> sums(operands_.size());
    std::vector<Work> works;
    for (Operand& operand : operands_) {
      std::vector<double>& own = sums[works.size()];
      works.push_back(operand.IsDouble(call) ? Measure<double>(call, operand, variables, own)
                                             : Measure<float>(call, operand, variables, own));
      if (variables != nullptr) variables += Handles(operand);
    }
    Run(works, threads_);
    for (size_t i = 0; i < sums.size(); ++i) {
      *call.Output(i, TF_DOUBLE, {}).data<double>() =
          std::accumulate(sums[i].begin(), sums[i].end(), 0.0);
    }
  }

 private:
  static int Handles(const Operand& operand) { return operand.accumulated + operand.master + 1; }

  template <class T>
  static Work Measure(const Call& call, Operand& operand, const Tensor* variables,
                      std::vector<double>& sums) {
    const Gradient gradient = operand.CheckedGradient(call, /*whole_rows=*/false);
    const auto transform =
        FromCoefficients<Transform<T>>(operand.CheckedNumbers<T>(call, 0).data());
    Require(variables != nullptr || (transform.l2 == 0 && !operand.accumulated),
            "The norm of the gradient needs variable '", operand.name, "'.");
    const Table<T> table = variables ? operand.CheckedTable<T>(variables, 0, false) : Table<T>();
    return MeasureGradient(gradient, table, transform, sums);
  }
};

}  // namespace

void RegisterStepOps() {
  Register<ApplyOp>(
      "TsoApply", /*stateful=*/true, {TSO_STEP_INPUTS, "enabled: bool", "calls: int64"}, {},
      {TSO_STEP_ATTRIBUTES, "rule: string", "seeds: list(int)", "deferred: list(int)",
       "roles: string = ''", "history: string = ''", "epoch: int = 0", "sweep_seed: int = 0"});
  Register<MeasureOp>("TsoMeasure", /*stateful=*/false, {TSO_STEP_INPUTS},
                      {"square_sums: V * double"}, {TSO_STEP_ATTRIBUTES});
}

}  // namespace tso
