// The ops that give a row for each id, as it would be after its pending steps (see pending.h).
//
// TsoGather reads the table, and TsoGatherSlot the slot in the place `role`.
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/lookup.h"
#include "tf_sparse_opt/kernels/tf/pending.h"

namespace tso {
namespace {

template <class Op>
class LookupOp {
 public:
  explicit LookupOp(const Attributes& attributes)
      : table_(attributes),
        variables_(attributes.Int("N")),
        threads_(Threads(attributes)),
        dtype_(attributes.Type("T")) {}

  void Compute(Call& call) {
    const Tensor ids = call.Input(variables_);
    table_.RequireInRange(ids.data<int64_t>(), ids.size());
    Shape shape = ids.shape();
    shape.insert(shape.end(), table_.shape.begin() + 1, table_.shape.end());
    Op& op = static_cast<Op&>(*this);
    dtype_ == TF_DOUBLE ? op.template Run<double>(call, ids, shape)
                        : op.template Run<float>(call, ids, shape);
  }

 protected:
  const Described table_;
  const int variables_, threads_;
  const TF_DataType dtype_;
};

struct GatherOp : LookupOp<GatherOp> {
  using LookupOp::LookupOp;

  template <class T>
  void Run(Call& call, const Tensor& ids, const Shape& shape) {
    const std::vector<Tensor>& variables = call.Variables(variables_);
    const IdleRows<T> rows = TakeTable<T>(variables, table_);
    Require(rows.dtype == ToDtype(dtype_), "Variable '", table_.name, "' has the wrong dtype.");
    huge_pages.Notice(0, rows.weights, variables.back().bytes());
    Gather(rows, ids.data<int64_t>(), ids.size(), call.Output(0, dtype_, shape).data(), threads_);
  }

  HugePages huge_pages;
};

struct GatherSlotOp : LookupOp<GatherSlotOp> {
  explicit GatherSlotOp(const Attributes& attributes)
      : LookupOp(attributes), role(attributes.Int("role")) {
    Require(variables_ == kFirstSlot + kRoles.size() + 1 && role < kRoles.size(),
            "Expected the pending steps, a slot for each role and the table.");
  }

  template <class T>
  void Run(Call& call, const Tensor& ids, const Shape& shape) {
    const std::vector<Tensor>& variables = call.Variables(variables_);
    IdleRows<T> rows = TakeWeights<T>(variables.back(), table_);
    TakePending(variables.data(), &variables[kFirstSlot], kRoles, table_, rows);
    const T* const by_role[] = {rows.m, rows.v, rows.row_v, rows.u, rows.mean};
    Require(by_role[role] != nullptr, "Variable '", table_.name, "' has no such slot.");
    const Tensor output = call.Output(0, kTfDtype<T>, kRoles[role] == 'r' ? ids.shape() : shape);
    GatherSlot(rows, by_role[role], ids.data<int64_t>(), ids.size(), output.data<T>(), threads_);
  }

  const size_t role;
};

}  // namespace

void RegisterLookupOps() {
  const Specs inputs = {"variables: N * resource", "ids: int64"};
  const Specs attributes = {"N: int >= 1", "T: {half, bfloat16, float, double}", TSO_ONE_VARIABLE};
  Register<GatherOp>("TsoGather", /*stateful=*/true, inputs, {"rows: T"}, attributes);
  Register<GatherSlotOp>("TsoGatherSlot", /*stateful=*/true, inputs, {"rows: T"},
                         {"N: int >= 1", "T: {float, double}", TSO_ONE_VARIABLE, "role: int >= 0"});
}

}  // namespace tso
