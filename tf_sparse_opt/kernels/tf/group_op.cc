// TsoGroup: checks a sparse gradient, and finds which of its entries share an index.
//
// The outputs are those of `Grouping::Write`. The ids come in order of first appearance, or sorted.
#include <climits>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

class GroupOp {
 public:
  explicit GroupOp(const Attributes& attributes)
      : name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        axis_(attributes.Int("axis")),
        sorted_(attributes.Bool("sorted")) {
    Require(axis_ < static_cast<int64_t>(shape_.size()), "Variable '", name_, "' has no axis ",
            axis_);
  }

  void Compute(Call& call) const {
    const Tensor indices = call.Input(0), values = call.Input(1);
    Shape expected = shape_;
    expected[axis_] = indices.size();
    Require(indices.shape().size() == 1 && values.shape() == expected, "The gradient of variable '",
            name_, "' of shape ", shape_, " has indices of shape ", indices.shape(),
            ", so its values must have shape ", expected, ". Received: ", values.shape());
    Require(indices.size() < INT32_MAX, "The gradient of variable '", name_, "' has ",
            indices.size(), " indices; the limit is ", INT32_MAX - 1);

    const int32_t count = indices.size();
    Grouping grouping = indices.dtype() == TF_INT32 ? Grouping(indices.data<int32_t>(), count)
                                                    : Grouping(indices.data<int64_t>(), count);
    if (const std::optional<int64_t> bad = grouping.FirstOutOfRange(shape_[axis_])) {
      Require(false, "Index ", *bad, " is out of range for variable '", name_, "', which has ",
              shape_[axis_], axis_ == 0 ? " rows." : " columns.");
    }
    if (sorted_) grouping.Sort();

    const Tensor ids = call.Output(0, TF_INT64, {grouping.groups()}),
                 starts = call.Output(1, TF_INT32, {grouping.groups() + 1}),
                 order = call.Output(2, TF_INT32, {count});
    grouping.Write(ids.data<int64_t>(), starts.data<int32_t>(), order.data<int32_t>());
  }

 private:
  const std::string name_;
  const Shape shape_;
  const int64_t axis_;
  const bool sorted_;
};

}  // namespace

void RegisterGroupOp() {
  Register<GroupOp>("TsoGroup", /*stateful=*/false, {"indices: Tindices", "values: T"},
                    {"ids: int64", "starts: int32", "order: int32"},
                    {"Tindices: {int32, int64}", "T: type", "variable_name: string",
                     "variable_shape: list(int)", "axis: int >= 0", "sorted: bool"});
}

}  // namespace tso
