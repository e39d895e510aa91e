// The ops that apply to some rows the steps that they have missed.
//
// TsoCatchUp works in place, on distinct rows. It takes the slots in the roles m, v, u and mean,
// the stamps and the weights. TsoCaughtUp is given rows that were gathered, and returns them as
// they would be; it takes m, v and the stamps. A row's stamp picks its factors. A variable that is
// not in use has a single row, and is ignored.
//
// TsoAverage takes a moving average and the weights, and one factor for each of its distinct rows.
#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

// The inputs that follow the variables.
enum { kIds, kFactors, kStored = 2, kEnabled = 2, kStamp };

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

  // The buffer of the variable that is this input; null if it is not in use and need not be.
  template <class T>
  T* Buffer(const std::vector<Tensor>& variables, int input, const Shape& shape, bool needed) {
    const Tensor& variable = variables[input];
    Shape unused = shape;
    unused[0] = 1;
    const bool used = variable.shape() == shape;
    Require((used || (!needed && variable.shape() == unused)) &&
                variable.dtype() == (sizeof(T) == sizeof(float) ? TF_FLOAT : TF_DOUBLE),
            "Variable '", name_, "' or one of its slots has the wrong shape or dtype.");
    huge_pages_.Notice(input, variable.data(), variable.bytes());
    return used ? variable.data<T>() : nullptr;
  }

  // Takes the slots, whose `roles` are one letter each, and the stamps. Returns the roles in use.
  template <class T>
  std::string TakeOwed(const std::vector<Tensor>& variables, const std::string& roles,
                       IdleRows<T>& rows) {
    std::string used;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (T* slot = Buffer<T>(variables, i, shape_, false)) {
        rows.slots[used.size()] = slot;
        used += roles[i];
      }
    }
    rows.stamps = Buffer<float>(variables, roles.size(), {shape_[0]}, false);
    return used;
  }

  template <class T>
  void CheckAndRun(const Call& call, const std::string& form, IdleRows<T> rows) {
    const CompiledIdleRule<T> rule = FindIdleRule<T>(form);
    Require(rule.catch_up != nullptr, "No closed form has the slots '", form, "'.");
    const Tensor ids = Input(call, kIds), factors = Input(call, kFactors);
    const int64_t count = ids.size(), histories = factors.size() / rule.factors;
    Require(factors.shape() == Shape{rows.stamps != nullptr ? histories : count, rule.factors},
            "The factors of variable '", name_, "' have the wrong shape.");
    rows.ids = ids.data<int64_t>();
    rows.width = std::accumulate(shape_.begin() + 1, shape_.end(), int64_t{1}, std::multiplies<>());
    rows.factors = factors.data<T>();
    Require(AreInRange(rows, count, shape_[0], histories) && rows.stamp >= 0 &&
                (rows.stamps == nullptr || rows.stamp < histories),
            "An index or stamp of variable '", name_, "' is out of range.");
    CatchUp(rule, rows, count, threads_);
  }

  const std::string name_;
  const Shape shape_;

 private:
  const int threads_;
  HugePages huge_pages_;
};

struct CatchUpOp : IdleOp<CatchUpOp, 6> {
  using IdleOp::IdleOp;

  template <class T>
  void Run(Call& call) {
    if (!Input(call, kEnabled).scalar<bool>()) return;
    const std::vector<Tensor>& variables = call.Variables(6, 6);
    IdleRows<T> rows{};
    const std::string form = TakeOwed(variables, "mvun", rows);
    rows.weights = Buffer<T>(variables, 5, shape_, true);
    rows.stamp = Input(call, kStamp).scalar<float>();
    if (rows.stamps != nullptr) CheckAndRun(call, form, rows);
  }
};

struct CaughtUpOp : IdleOp<CaughtUpOp, 3> {
  using IdleOp::IdleOp;

  template <class T>
  void Run(Call& call) {
    const Tensor stored = Input(call, kStored);
    Shape expected = Input(call, kIds).shape();
    expected.insert(expected.end(), shape_.begin() + 1, shape_.end());
    Require(stored.shape() == expected, "Expected rows of shape ", expected);
    IdleRows<T> rows{};
    rows.weights = call.Output(0, stored.dtype(), expected).data<T>();
    rows.stored = stored.data<T>();
    if (stored.size() == 0) return;
    const std::string form = TakeOwed(call.Variables(3, 3, /*exclusive=*/false), "mv", rows);
    if (rows.stamps != nullptr) return CheckAndRun(call, form, rows);
    std::copy_n(rows.stored, stored.size(), rows.weights);
  }
};

struct AverageOp : IdleOp<AverageOp, 2> {
  explicit AverageOp(const Attributes& attributes)
      : IdleOp(attributes), form(attributes.Bool("overwrite") ? "overwrite" : "average") {}

  template <class T>
  void Run(Call& call) {
    if (!Input(call, kEnabled).scalar<bool>()) return;
    const std::vector<Tensor>& variables = call.Variables(2, 2);
    IdleRows<T> rows{};
    rows.slots[0] = Buffer<T>(variables, 0, shape_, true);
    rows.weights = Buffer<T>(variables, 1, shape_, true);
    CheckAndRun(call, form, rows);
  }

  const std::string form;
};

}  // namespace

#define TSO_IDLE_ATTRIBUTES \
  "T: {float, double}", "variable_name: string", "variable_shape: list(int)", "threads: int >= 0"

void RegisterCatchUpOps() {
  Register<CatchUpOp>(
      "TsoCatchUp", /*stateful=*/true,
      {"m: resource", "v: resource", "u: resource", "mean: resource", "stamps: resource",
       "weights: resource", "ids: int64", "factors: T", "enabled: bool", "stamp: float"},
      {}, {TSO_IDLE_ATTRIBUTES});
  Register<CaughtUpOp>(
      "TsoCaughtUp", /*stateful=*/true,
      {"m: resource", "v: resource", "stamps: resource", "ids: int64", "factors: T", "stored: T"},
      {"rows: T"}, {TSO_IDLE_ATTRIBUTES});
  Register<AverageOp>(
      "TsoAverage", /*stateful=*/true,
      {"average: resource", "weights: resource", "ids: int64", "factors: T", "enabled: bool"}, {},
      {TSO_IDLE_ATTRIBUTES, "overwrite: bool"});
}

}  // namespace tso
