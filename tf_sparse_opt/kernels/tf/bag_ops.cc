// The ops of a pooled lookup.
//
// A bag is the last axis of `ids` or, given `splits`, a range of them. `splits` and `weights` are
// lists of one tensor or none. If the table follows its pending steps (see pending.h), its rows are
// caught up as they are read.
//
// TsoPool sums the weighted rows of each bag. TsoPoolDots gives the gradient of the weights.
// TsoEntries lists the bag of each id for the gradient of the table, and with a mask the ids kept.
#include <climits>

#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/pooling.h"
#include "tf_sparse_opt/kernels/tf/dtypes.h"
#include "tf_sparse_opt/kernels/tf/pending.h"

namespace tso {
namespace {

class BagOp {
 protected:
  explicit BagOp(const Attributes& attributes)
      : ragged_(attributes.Length("Tsplits") != 0), mask_zero_(attributes.Bool("mask_zero")) {}

  // Takes the ids and their splits from input `next` on, and gives the shape of the bags.
  Bags CheckedBags(const Call& call, int& next, Shape& shape) const {
    const Tensor ids = call.Input(next++);
    shape = ids.shape();
    Require(!shape.empty(), "The ids need an axis to pool.");
    Bags bags{ids.data<int64_t>(), ids.size(), 1, nullptr, mask_zero_};
    shape.pop_back();
    if (ragged_) {
      const Tensor splits = call.Input(next++);
      const int64_t *begin = splits.data<int64_t>(), size = splits.size();
      Require(splits.dtype() == TF_INT64 && size > 0 && begin[0] == 0 &&
                  begin[size - 1] == bags.entries && std::is_sorted(begin, begin + size),
              "The row splits of the ids must ascend from 0 to ", bags.entries);
      bags.splits = begin;
      shape = {size - 1};
    }
    for (int64_t size : shape) bags.count *= size;
    Require(std::max(bags.entries, bags.count) < INT32_MAX, "The limit of ids and of bags is ",
            INT32_MAX - 1);
    return bags;
  }

 private:
  const bool ragged_, mask_zero_;
};

template <bool kDots>
class PoolOp : BagOp {
 public:
  explicit PoolOp(const Attributes& attributes)
      : BagOp(attributes),
        table_(attributes),
        variables_(attributes.Int("N")),
        weighted_(attributes.Length("Tweights") != 0),
        is_double_(attributes.Type("T") == TF_DOUBLE),
        threads_(Threads(attributes)) {
    Require(table_.shape.size() == 2, "Variable '", table_.name, "' is not a matrix.");
  }

  void Compute(Call& call) { is_double_ ? Run<double>(call) : Run<float>(call); }

 private:
  template <class T>
  void Run(Call& call) {
    int next = variables_;
    Shape shape;
    const Bags bags = CheckedBags(call, next, shape);
    table_.RequireInRange(bags.ids, bags.entries);
    const Shape ids_shape = call.Input(variables_).shape();
    const T* weights = weighted_ ? Checked<T>(call.Input(next++), ids_shape, "weights") : nullptr;
    const std::vector<Tensor>& variables = call.Variables(variables_);
    const IdleRows<T> table = TakeTable<T>(variables, table_);
    huge_pages_.Notice(0, table.weights, variables.back().bytes());
    shape.push_back(table_.shape[1]);
    const TF_DataType dtype = is_double_ ? TF_DOUBLE : TF_FLOAT;
    if constexpr (kDots) {
      const T* sums = Checked<T>(call.Input(next++), shape, "sums");
      const T* gradient = Checked<T>(call.Input(next++), shape, "gradients");
      T* dots = call.Output(0, dtype, ids_shape).data<T>();
      Require(PoolDots(table, bags, weights, sums, gradient, dots, threads_), "Variable '",
              table_.name,
              "' has changed since it was pooled, so the gradient of the ids' weights is lost. "
              "Take all gradients before you apply any.");
    } else {
      Pool(table, bags, weights, call.Output(0, dtype, shape).data<T>(), threads_);
    }
  }

  template <class T>
  const T* Checked(const Tensor& tensor, const Shape& shape, const char* what) const {
    Require(tensor.shape() == shape && ToDtype(tensor.dtype()) == kDtype<T>, "The ", what,
            " for variable '", table_.name, "' must be floats of shape ", shape,
            ". Received: ", tensor.shape());
    return tensor.data<T>();
  }

  const Described table_;
  const int variables_;
  const bool weighted_, is_double_;
  const int threads_;
  HugePages huge_pages_;
};

class EntriesOp : BagOp {
 public:
  explicit EntriesOp(const Attributes& attributes)
      : BagOp(attributes), with_places_(attributes.Bool("with_places")) {}

  void Compute(Call& call) const {
    int next = 0;
    Shape shape;
    const Bags bags = CheckedBags(call, next, shape);
    const int64_t count = CountEntries(bags);
    const Tensor ids = call.Output(0, TF_INT64, {bags.mask_zero ? count : 0}),
                 bag_of = call.Output(1, TF_INT32, {count}),
                 places = call.Output(2, TF_INT32, {bags.mask_zero && with_places_ ? count : 0});
    ListEntries(bags, ids.data<int64_t>(), bag_of.data<int32_t>(),
                with_places_ ? places.data<int32_t>() : nullptr);
  }

 private:
  const bool with_places_;
};

}  // namespace

#define TSO_POOL_INPUTS \
  "variables: N * resource", "ids: int64", "splits: Tsplits", "weights: Tweights"

void RegisterBagOps() {
  const Specs attributes = {"N: int >= 1",
                            "T: {float, double}",
                            "stored_as: type",
                            "Tsplits: list(type) >= 0",
                            "Tweights: list(type) >= 0",
                            "mask_zero: bool",
                            TSO_ONE_VARIABLE};
  Register<PoolOp<false>>("TsoPool", /*stateful=*/true, {TSO_POOL_INPUTS}, {"sums: T"}, attributes);
  Register<PoolOp<true>>("TsoPoolDots", /*stateful=*/true,
                         {TSO_POOL_INPUTS, "sums: T", "gradient: T"}, {"dots: T"}, attributes);
  Register<EntriesOp>("TsoEntries", /*stateful=*/false, {"ids: int64", "splits: Tsplits"},
                      {"kept: int64", "bags: int32", "places: int32"},
                      {"Tsplits: list(type) >= 0", "mask_zero: bool", "with_places: bool"});
}

}  // namespace tso
