// TsoGroup: checks a sparse gradient, and finds which of its entries share an index.
//
// The outputs are those of `Grouping::Write`. The ids come in order of first appearance, or sorted.
//
// TsoGroupBags does so for a gradient whose entries are rows of `values`, picked by `bags` and
// perhaps multiplied by `scales`. Its `order` holds those rows, and its ids are always sorted.
#include <climits>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/sorting.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

class IndicesOp {
 protected:
  explicit IndicesOp(const Attributes& attributes)
      : name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        axis_(attributes.Int("axis")) {
    Require(axis_ < static_cast<int64_t>(shape_.size()), "Variable '", name_, "' has no axis ",
            axis_);
  }

  void RequireInRange(const int64_t* ids, int64_t count) const {
    if (const std::optional<int64_t> bad = FirstOutOfRange(ids, count, shape_[axis_])) {
      Require(false, "Index ", *bad, " is out of range for variable '", name_, "', which has ",
              shape_[axis_], axis_ == 0 ? " rows." : " columns.");
    }
  }

  const std::string name_;
  const Shape shape_;
  const int64_t axis_;
};

class GroupOp : IndicesOp {
 public:
  explicit GroupOp(const Attributes& attributes)
      : IndicesOp(attributes), sorted_(attributes.Bool("sorted")) {}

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
    RequireInRange(grouping.distinct(), grouping.groups());
    if (sorted_) grouping.Sort();

    const Tensor ids = call.Output(0, TF_INT64, {grouping.groups()}),
                 starts = call.Output(1, TF_INT32, {grouping.groups() + 1}),
                 order = call.Output(2, TF_INT32, {count});
    grouping.Write(ids.data<int64_t>(), starts.data<int32_t>(), order.data<int32_t>());
  }

 private:
  const bool sorted_;
};

class GroupBagsOp : IndicesOp {
 public:
  explicit GroupBagsOp(const Attributes& attributes)
      : IndicesOp(attributes),
        scaled_(attributes.Length("Tscales") != 0),
        threads_(std::min<int64_t>(attributes.Int("threads"), kMostThreads)) {}

  void Compute(Call& call) const {
    const Tensor indices = call.Input(0), values = call.Input(1), bags = call.Input(2);
    const Shape shape = values.shape(), one_each = {indices.size()};
    Require(axis_ == 0 && shape_.size() == 2 && shape.size() == 2 && shape[1] == shape_[1] &&
                indices.shape() == one_each && bags.shape() == one_each &&
                indices.size() < INT32_MAX && (!scaled_ || call.Input(3).size() == indices.size()),
            "The gradient of variable '", name_, "' of shape ", shape_, " has indices of shape ",
            indices.shape(), ", which do not fit ", bags.size(), " rows of values from ", shape);
    const int32_t count = indices.size();
    const int32_t* bag_of = bags.data<int32_t>();
    RequireInRange(indices.data<int64_t>(), count);
    const auto is_bag = [&](int32_t bag) { return bag >= 0 && bag < shape[0]; };
    Require(std::all_of(bag_of, bag_of + count, is_bag), "A bag of variable '", name_,
            "' has no gradient.");

    int32_t* order = call.Output(2, TF_INT32, {count}).data<int32_t>();
    const auto allocate = [&](int32_t groups) {
      return GroupArrays{call.Output(0, TF_INT64, {groups}).data<int64_t>(),
                         call.Output(1, TF_INT32, {groups + 1}).data<int32_t>()};
    };
    SortIntoGroups(indices.data<int64_t>(), scaled_ ? nullptr : bag_of, count, shape_[0], order,
                   allocate, threads_);
    if (!scaled_) return;
    const Tensor scales = call.Input(3), ordered = call.Output(3, scales.dtype(), {count});
    Require(scales.dtype() == TF_FLOAT || scales.dtype() == TF_DOUBLE, "Scales must be floats.");
    scales.dtype() == TF_FLOAT ? Pick(scales.data<float>(), order, count, ordered.data<float>())
                               : Pick(scales.data<double>(), order, count, ordered.data<double>());
    Pick(bag_of, order, count, order);
  }

 private:
  template <class T>
  static void Pick(const T* from, const int32_t* order, int32_t count, T* to) {
    for (int32_t k = 0; k < count; ++k) to[k] = from[order[k]];
  }

  const bool scaled_;
  const int threads_;
};

}  // namespace

void RegisterGroupOp() {
  Register<GroupOp>("TsoGroup", /*stateful=*/false, {"indices: Tindices", "values: T"},
                    {"ids: int64", "starts: int32", "order: int32"},
                    {"Tindices: {int32, int64}", "T: type", "variable_name: string",
                     "variable_shape: list(int)", "axis: int >= 0", "sorted: bool"});
  Register<GroupBagsOp>("TsoGroupBags", /*stateful=*/false,
                        {"indices: int64", "values: T", "bags: int32", "scales: Tscales"},
                        {"ids: int64", "starts: int32", "order: int32", "ordered_scales: Tscales"},
                        {"T: type", "Tscales: list(type) >= 0", "variable_name: string",
                         "variable_shape: list(int)", "axis: int >= 0", "threads: int >= 0"});
}

}  // namespace tso
