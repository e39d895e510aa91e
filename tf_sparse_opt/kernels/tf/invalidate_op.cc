// TsoInvalidate gives a variable a value of another dtype, so that every later read or write of it
// raises. No stock op can do that. It touches no element, and so also serves a variable on a GPU.
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

struct InvalidateOp {
  explicit InvalidateOp(const Attributes&) {}
  void Compute(Call& call) const { call.Assign(0, 1); }
};

}  // namespace

void RegisterInvalidateOp() {
  Register<InvalidateOp>("TsoInvalidate", /*stateful=*/true, {"variable: resource", "value: bool"},
                         {}, {});
  RegisterKernel<InvalidateOp>("TsoInvalidate", "GPU", {"variable", "value"});
}

}  // namespace tso
