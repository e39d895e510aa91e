// The ops that apply to distinct rows, in place, the steps that they have missed.
//
// TsoSettle takes pending steps with a slot for each role (see pending.h), and stamps the rows
// anew. TsoAverage takes a moving average and the weights, and one factor for each row.
#include "tf_sparse_opt/kernels/cpu/catch_up.h"
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/work.h"
#include "tf_sparse_opt/kernels/tf/pending.h"

namespace tso {
namespace {

class SettleOp {
 public:
  explicit SettleOp(const Attributes& attributes)
      : table_(attributes),
        threads_(Threads(attributes)),
        epoch_(attributes.Int("epoch")),
        seed_(attributes.Int("seed")) {
    Require(attributes.Int("N") == kVariables,
            "Expected the pending steps, a slot for each role and the table.");
  }

  void Compute(Call& call) const {
    const Tensor ids = call.Input(kVariables);
    table_.RequireInRange(ids.data<int64_t>(), ids.size());
    const std::vector<Tensor>& variables = call.Variables(kVariables);
    variables.back().dtype() == TF_DOUBLE ? Apply<double>(variables, ids)
                                          : Apply<float>(variables, ids);
  }

 private:
  static constexpr int kVariables = kFirstSlot + kRoles.size() + 1;

  template <class T>
  void Apply(const std::vector<Tensor>& variables, const Tensor& ids) const {
    IdleRows<T> rows = TakeWeights<T>(variables.back(), table_);
    const int64_t* header = TakeHeader(variables.data(), table_);
    if (header[kSteps] == 0) return;
    TakePending(variables.data(), &variables[kFirstSlot], kRoles, table_, rows);
    if (rows.stamps == nullptr) return;
    rows.rounding_key = RoundingKey(header[kLastStep], seed_);
    const float stamp = CheckedStamps(epoch_, rows.histories).OfStep(header[kSteps]);
    const auto settle = [&, all = ids.data<int64_t>()](int64_t begin, int64_t end) {
      Settle(rows, all + begin, end - begin, stamp);
    };
    Run({ByRows(ids.size(), rows.width, settle)}, threads_);
  }

  const Described table_;
  const int threads_;
  const int64_t epoch_, seed_;
};

class AverageOp {
 public:
  explicit AverageOp(const Attributes& attributes)
      : table_(attributes),
        threads_(Threads(attributes)),
        form_(attributes.Bool("overwrite") ? "overwrite" : "average") {}

  void Compute(Call& call) {
    if (!call.Input(kEnabled).scalar<bool>()) return;
    call.Input(kShares).dtype() == TF_DOUBLE ? Apply<double>(call) : Apply<float>(call);
  }

 private:
  enum { kAverage, kWeights, kIds, kShares, kEnabled };

  template <class T>
  void Apply(Call& call) {
    const Tensor ids = call.Input(kIds), shares = call.Input(kShares);
    Require(shares.size() == ids.size(), "Expected one factor for each id.");
    table_.RequireInRange(ids.data<int64_t>(), ids.size());
    const std::vector<Tensor>& variables = call.Variables(kIds);
    for (int i : {kAverage, kWeights}) {
      huge_pages_.Notice(i, variables[i].data(), variables[i].bytes());
    }
    IdleRows<T> rows{kDtype<T>, Buffer<T>(variables[kWeights], table_.shape, true, table_.name),
                     table_.Width()};
    rows.slots[rows.slot_count++] = Buffer<T>(variables[kAverage], table_.shape, true, table_.name);
    rows.move = FindIdleRule<T>(form_);
    const auto move = [&, all = ids.data<int64_t>(), kept = shares.data<T>()](int64_t begin,
                                                                              int64_t end) {
      MoveEach(rows, all + begin, end - begin, kept + begin);
    };
    Run({ByRows(ids.size(), rows.width, move)}, threads_);
  }

  const Described table_;
  const int threads_;
  const std::string form_;
  HugePages huge_pages_;
};

}  // namespace

void RegisterCatchUpOps() {
  Register<SettleOp>("TsoSettle", /*stateful=*/true, {"variables: N * resource", "ids: int64"}, {},
                     {"N: int >= 1", TSO_ONE_VARIABLE, "epoch: int", "seed: int"});
  Register<AverageOp>(
      "TsoAverage", /*stateful=*/true,
      {"average: resource", "weights: resource", "ids: int64", "factors: T", "enabled: bool"}, {},
      {"T: {float, double}", TSO_ONE_VARIABLE, "overwrite: bool"});
}

}  // namespace tso
