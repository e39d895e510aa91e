// The ops that apply to some rows the steps that they have missed.
//
// TsoCatchUp works in place, on distinct rows. TsoCaughtUp is given rows that were gathered, and
// returns them as they would be; without pending `steps`, as they are. A row's stamp picks its
// factors. A variable that is not in use has a single row, and is ignored.
//
// TsoAverage takes a moving average and the weights, and one factor for each of its distinct rows.
#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/pending.h"

namespace tso {
namespace {

// The inputs that follow the variables.
enum { kIds, kFactors, kStored = 2, kSteps, kEnabled = 2, kStamp, kRoundingKey };

template <class Op, int kVariables>
class IdleOp {
 public:
  explicit IdleOp(const Attributes& attributes)
      : name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        threads_(std::min<int64_t>(attributes.Int("threads"), kMostThreads)) {
    Require(!shape_.empty(), "Variable '", name_, "' is a scalar, so it has no rows.");
  }

  void Compute(Call& call) {
    Op& op = static_cast<Op&>(*this);
    const bool is_double = Input(call, kFactors).dtype() == TF_DOUBLE;
    is_double ? op.template Run<double>(call) : op.template Run<float>(call);
  }

 protected:
  static Tensor Input(const Call& call, int input) { return call.Input(kVariables + input); }

  template <class T>
  void CheckAndRun(const Call& call, const CompiledIdleRule<T>& rule, IdleRows<T> rows) {
    const Tensor ids = Input(call, kIds);
    rows.ids = ids.data<int64_t>();
    rows.count = ids.size();
    Require(!FirstOutOfRange(rows.ids, rows.count, shape_[0]), "An index of variable '", name_,
            "' is out of range.");
    CatchUp(rule, rows, threads_);
  }

  const std::vector<Tensor>& Variables(Call& call) {
    const std::vector<Tensor>& variables = call.Variables(kVariables);
    for (int i = 0; i < kVariables; ++i) {
      huge_pages_.Notice(i, variables[i].data(), variables[i].bytes());
    }
    return variables;
  }

  const std::string name_;
  const Shape shape_;

 private:
  const int threads_;
  HugePages huge_pages_;
};

struct CatchUpOp : IdleOp<CatchUpOp, 7> {
  using IdleOp::IdleOp;

  template <class T>
  void Run(Call& call) {
    if (!Input(call, kEnabled).scalar<bool>()) return;
    const std::vector<Tensor>& variables = Variables(call);
    IdleRows<T> rows{};
    const auto rule =
        TakePending(variables, 0, "mvrun", Input(call, kFactors), shape_, name_, rows);
    TakeWeights(variables.back(), shape_, name_, rows);
    rows.rounding_key = Input(call, kRoundingKey).scalar<uint32_t>();
    rows.stamp = Input(call, kStamp).scalar<float>();
    if (rows.stamps != nullptr) CheckAndRun(call, rule, rows);
  }
};

struct CaughtUpOp : IdleOp<CaughtUpOp, 4> {
  using IdleOp::IdleOp;

  template <class T>
  void Run(Call& call) {
    const Tensor stored = Input(call, kStored);
    if (Input(call, kSteps).scalar<int64_t>() == 0) return call.Forward(stored, 0);
    Shape expected = Input(call, kIds).shape();
    expected.insert(expected.end(), shape_.begin() + 1, shape_.end());
    IdleRows<T> rows{};
    TakeWeights(stored, expected, name_, rows);
    const std::vector<Tensor>& variables = Variables(call);
    const auto rule = TakePending(variables, 0, "mvr", Input(call, kFactors), shape_, name_, rows);
    if (rows.stamps == nullptr || stored.size() == 0) return call.Forward(stored, 0);
    rows.gathered = true;
    rows.output = call.Output(0, stored.dtype(), expected).data();
    CheckAndRun(call, rule, rows);
  }
};

struct AverageOp : IdleOp<AverageOp, 2> {
  explicit AverageOp(const Attributes& attributes)
      : IdleOp(attributes), form(attributes.Bool("overwrite") ? "overwrite" : "average") {}

  template <class T>
  void Run(Call& call) {
    if (!Input(call, kEnabled).scalar<bool>()) return;
    const std::vector<Tensor>& variables = Variables(call);
    const Tensor factors = Input(call, kFactors);
    Require(factors.size() == Input(call, kIds).size(), "Expected one factor for each id.");
    IdleRows<T> rows{};
    rows.slots[0] = Buffer<T>(variables[0], shape_, true, name_);
    rows.weights = Buffer<T>(variables[1], shape_, true, name_);
    rows.factors = factors.data<T>();
    rows.width = std::accumulate(shape_.begin() + 1, shape_.end(), int64_t{1}, std::multiplies<>());
    CheckAndRun(call, FindIdleRule<T>(form), rows);
  }

  const std::string form;
};

}  // namespace

#define TSO_IDLE_ATTRIBUTES \
  "T: {float, double}", "variable_name: string", "variable_shape: list(int)", "threads: int >= 0"

void RegisterCatchUpOps() {
  Register<CatchUpOp>("TsoCatchUp", /*stateful=*/true,
                      {"stamps: resource", "m: resource", "v: resource", "row_v: resource",
                       "u: resource", "mean: resource", "weights: resource", "ids: int64",
                       "factors: T", "enabled: bool", "stamp: float", "rounding_key: uint32"},
                      {}, {TSO_IDLE_ATTRIBUTES});
  Register<CaughtUpOp>("TsoCaughtUp", /*stateful=*/true,
                       {"stamps: resource", "m: resource", "v: resource", "row_v: resource",
                        "ids: int64", "factors: T", "stored: S", "steps: int64"},
                       {"rows: S"}, {TSO_IDLE_ATTRIBUTES, "S: {half, bfloat16, float, double}"});
  Register<AverageOp>(
      "TsoAverage", /*stateful=*/true,
      {"average: resource", "weights: resource", "ids: int64", "factors: T", "enabled: bool"}, {},
      {TSO_IDLE_ATTRIBUTES, "overwrite: bool"});
}

}  // namespace tso
