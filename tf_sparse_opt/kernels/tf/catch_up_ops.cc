// TsoCatchUp and TsoCaughtUp: apply to some rows the idle steps that they have missed.
//
// TsoCatchUp works in place, on distinct rows. TsoCaughtUp is given rows that were gathered, and
// returns them as they would be. Both take the slots, then the stamps; TsoCatchUp then the weights.
// A row's stamp picks its factors. Unless `stamped`, there is one row of factors for each id.
#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

enum Input { kIds, kFactors, kStored = 2, kStamp = 2, kEnabled };

template <bool kInPlace>
class CatchUpOp {
 public:
  explicit CatchUpOp(const Attributes& attributes)
      : rule_(attributes.String("rule")),
        name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        stamped_(attributes.Bool("stamped")),
        variables_(attributes.Int("N")),
        threads_(std::min<int64_t>(attributes.Int("threads"), kMostThreads)) {
    Require(!shape_.empty(), "Variable '", name_, "' is a scalar, so it has no rows.");
  }

  void Compute(Call& call) {
    if (kInPlace && !call.Input(variables_ + kEnabled).scalar<bool>()) return;
    call.Input(variables_ + kFactors).dtype() == TF_DOUBLE ? Run<double>(call) : Run<float>(call);
  }

 private:
  template <class T>
  void Run(Call& call) {
    const CompiledIdleRule<T> rule = FindIdleRule<T>(rule_);
    Require(rule.catch_up != nullptr, "No closed form is called '", rule_, "'.");
    const int slots = rule.slots;
    const Tensor ids = call.Input(variables_ + kIds), factors = call.Input(variables_ + kFactors);
    const int64_t count = ids.size(), histories = factors.size() / rule.factors;
    Require(variables_ == slots + stamped_ + kInPlace && (stamped_ || histories == count) &&
                factors.shape() == Shape{histories, rule.factors},
            "The slots or factors of variable '", name_, "' do not fit '", rule_, "'.");
    const std::vector<Tensor>& variables = call.Variables(variables_, variables_, kInPlace);
    for (int i = 0; i < variables_; ++i) {
      const bool is_stamps = stamped_ && i == slots;
      Require(variables[i].shape() == (is_stamps ? Shape{shape_[0]} : shape_) &&
                  variables[i].dtype() == (is_stamps ? TF_UINT32 : factors.dtype()),
              "Variable '", name_, "' or one of its slots has the wrong shape or dtype.");
      huge_pages_.Notice(i, variables[i].data(), variables[i].bytes());
    }

    IdleRows<T> rows{};
    rows.ids = ids.data<int64_t>();
    rows.width = std::accumulate(shape_.begin() + 1, shape_.end(), int64_t{1}, std::multiplies<>());
    rows.factors = factors.data<T>();
    if (stamped_) rows.stamps = variables[slots].data<uint32_t>();
    for (int s = 0; s < slots; ++s) rows.slots[s] = variables[s].data<T>();
    Require(AreInRange(rows, count, shape_[0], histories), "An index or stamp of variable '", name_,
            "' is out of range.");

    if constexpr (kInPlace) {
      rows.weights = variables.back().data<T>();
      rows.stamp = call.Input(variables_ + kStamp).scalar<uint32_t>();
      Require(!stamped_ || rows.stamp < histories, "The stamp is out of range.");
    } else {
      const Tensor stored = call.Input(variables_ + kStored);
      Shape expected = shape_;
      expected[0] = count;
      Require(stored.shape() == expected, "Expected rows of shape ", expected);
      rows.weights = call.Output(0, stored.dtype(), expected).data<T>();
      rows.stored = stored.data<T>();
      if (stored.size() == 0) return;
    }
    CatchUp(rule, rows, count, threads_);
  }

  const std::string rule_, name_;
  const Shape shape_;
  const bool stamped_;
  const int variables_, threads_;
  HugePages huge_pages_;
};

}  // namespace

void RegisterCatchUpOps() {
  const Specs attributes = {
      "N: int >= 1",           "T: {float, double}",        "rule: string",     "stamped: bool",
      "variable_name: string", "variable_shape: list(int)", "threads: int >= 0"};
  Register<CatchUpOp<true>>(
      "TsoCatchUp", /*stateful=*/true,
      {"variables: N * resource", "ids: int64", "factors: T", "stamp: uint32", "enabled: bool"}, {},
      attributes);
  Register<CatchUpOp<false>>("TsoCaughtUp", /*stateful=*/true,
                             {"variables: N * resource", "ids: int64", "factors: T", "stored: T"},
                             {"rows: T"}, attributes);
}

}  // namespace tso
