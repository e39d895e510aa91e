// TsoGroup: checks sparse gradients, and finds which entries of each share an index.
//
// The outputs are those of `Groups::Write`. The ids come in order of first appearance, or sorted.
//
// The entries of a gradient that is `bagged` are rows of its `values`, picked by its `bags` and, if
// it is `scaled`, multiplied by its `scales`. Its `order` holds those rows, and its ids are sorted.
#include <climits>
#include <exception>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/sorting.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/variables.h"

namespace tso {
namespace {

// The grouping of one gradient. Only the op's own thread may ask TensorFlow for anything, so the
// methods that call TensorFlow take turns with `Find` and `Write`, which run on any thread.
class Job {
 public:
  // `bags` and `scales` are the numbers of those inputs, or -1.
  Job(const Call& call, const Described& variable, int64_t axis, bool sorted, int indices_input,
      int values_input, int bags, int scales)
      : variable_(variable), axis_(axis), sorted_(sorted) {
    const Tensor indices = call.Input(indices_input);
    const Shape values = call.Input(values_input).shape(), one_each = {indices.size()};
    Shape expected = variable.shape;
    expected[axis] = bags >= 0 && !values.empty() ? values[0] : indices.size();
    Require(indices.shape() == one_each && values == expected, "The gradient of variable '",
            variable.name, "' of shape ", variable.shape, " has indices of shape ", indices.shape(),
            ", so its values must have shape ", expected, ". Received: ", values);
    Require(indices.size() < INT32_MAX, "The gradient of variable '", variable.name, "' has ",
            indices.size(), " indices; the limit is ", INT32_MAX - 1);
    is_wide_ = indices.dtype() == TF_INT64;
    Require(is_wide_ || (indices.dtype() == TF_INT32 && bags < 0), "The indices of variable '",
            variable.name, "' have the wrong dtype.");
    indices_ = indices.data(), count_ = indices.size(), sources_ = expected[axis];
    const auto one_for_each = [&](int input) {
      Tensor tensor = call.Input(input);
      Require(tensor.shape() == one_each, "The gradient of variable '", variable.name,
              "' has indices of shape ", one_each, ", which do not fit ", tensor.size(),
              " rows of values.");
      return tensor;
    };
    is_bagged_ = bags >= 0;
    if (is_bagged_) bag_of_ = one_for_each(bags).data<int32_t>();
    if (scales < 0) return;
    const Tensor given = one_for_each(scales);
    scales_ = given.data(), scales_dtype_ = given.dtype();
    Require(given.dtype() == TF_FLOAT || given.dtype() == TF_DOUBLE, "Scales must be floats.");
  }

  int64_t count() const { return count_; }
  bool HasUseForThreads() const { return is_bagged_ && count_ >= 2 * kChunkIds; }

  void Find(int threads) {
    const auto* wide = static_cast<const int64_t*>(indices_);
    if (!is_bagged_) {
      auto hashed = is_wide_
                        ? std::make_unique<Grouping>(wide, count_)
                        : std::make_unique<Grouping>(static_cast<const int32_t*>(indices_), count_);
      variable_.RequireInRange(hashed->distinct(), hashed->size(), axis_);
      if (sorted_) hashed->Sort();
      groups_ = std::move(hashed);
      return;
    }
    variable_.RequireInRange(wide, count_);
    const uint32_t bags = std::min<int64_t>(sources_, INT32_MAX);
    int faults = 0;
    for (int32_t i = 0; i < count_; ++i) faults |= static_cast<uint32_t>(bag_of_[i]) >= bags;
    Require(!faults, "A bag of variable '", variable_.name, "' has no gradient.");
    groups_ =
        SortIntoGroups(wide, scales_dtype_ ? nullptr : bag_of_, count_, variable_.Rows(), threads);
  }

  // Allocates the outputs of this gradient, which is number `place` of `all`. If it has scales, it
  // takes the output `next_scales`, and advances that number.
  void Allocate(const Call& call, int place, int all, int& next_scales) {
    ids_ = call.Output(place, TF_INT64, {groups_->size()}).data<int64_t>();
    starts_ = call.Output(all + place, TF_INT32, {groups_->size() + 1}).data<int32_t>();
    order_ = call.Output(2 * all + place, TF_INT32, {count_}).data<int32_t>();
    if (scales_dtype_) ordered_ = call.Output(next_scales++, *scales_dtype_, {count_}).data();
  }

  void Write() {
    groups_->Write(ids_, starts_, order_);
    groups_.reset();
    if (!scales_dtype_) return;
    scales_dtype_ == TF_FLOAT ? Pick<float>(scales_, ordered_) : Pick<double>(scales_, ordered_);
    Pick<int32_t>(bag_of_, order_);
  }

 private:
  template <class T>
  void Pick(const void* from, void* to) const {
    for (int32_t k = 0, count = count_; k < count; ++k) {
      static_cast<T*>(to)[k] = static_cast<const T*>(from)[order_[k]];
    }
  }

  const Described& variable_;
  const int axis_;
  const bool sorted_;
  bool is_wide_, is_bagged_;
  const void *indices_, *scales_ = nullptr;
  const int32_t* bag_of_ = nullptr;
  std::optional<TF_DataType> scales_dtype_;
  int32_t count_;
  int64_t sources_;
  std::unique_ptr<Groups> groups_;
  int64_t* ids_;
  int32_t *starts_, *order_;
  void* ordered_;
};

class GroupOp {
 public:
  explicit GroupOp(const Attributes& attributes)
      : variables_(DescribeAll(attributes)),
        axes_(ForEachVariable(attributes, "axes")),
        sorted_(ForEachVariable(attributes, "sorted")),
        bagged_(ForEachVariable(attributes, "bagged")),
        scaled_(ForEachVariable(attributes, "scaled")),
        bags_(attributes.Int("B")),
        threads_(Threads(attributes)) {
    const int all = variables_.size();
    int bags = 0, scales = 0;
    for (int i = 0; i < all; ++i) {
      Require(axes_[i] >= 0 && axes_[i] < static_cast<int64_t>(variables_[i].shape.size()),
              "Variable '", variables_[i].name, "' has no axis ", axes_[i]);
      Require(bagged_[i] ? axes_[i] == 0 : !scaled_[i], "Bags go by rows, and scales with bags.");
      bags += bagged_[i] != 0, scales += scaled_[i] != 0;
    }
    Require(attributes.Int("N") == all && attributes.Length("Tindices") == all &&
                attributes.Length("Tvalues") == all && bags == bags_ &&
                scales == attributes.Length("Tscales"),
            "The inputs do not fit the variables.");
  }

  void Compute(Call& call) const {
    const int all = variables_.size();
    std::vector<Job> jobs;
    jobs.reserve(all);
    for (int i = 0, bags = 2 * all, scales = bags + bags_; i < all; ++i) {
      jobs.emplace_back(call, variables_[i], axes_[i], sorted_[i], i, all + i,
                        bagged_[i] ? bags++ : -1, scaled_[i] ? scales++ : -1);
    }
    ForEach(jobs, [](Job& job, int threads) { job.Find(threads); });
    for (int i = 0, scales = 3 * all; i < all; ++i) jobs[i].Allocate(call, i, all, scales);
    ForEach(jobs, [](Job& job, int) { job.Write(); });
  }

 private:
  // Calls `visit(job, threads)` for each job. A job that would outlast all others gets all threads,
  // and the others get one thread each. The first error is thrown.
  template <class Visit>
  void ForEach(std::vector<Job>& jobs, const Visit& visit) const {
    std::vector<Job*> others;
    int64_t ids = 0, all = 0;
    for (const Job& job : jobs) all += job.count();
    for (Job& job : jobs) {
      if (job.HasUseForThreads() && job.count() > all / Workers(kMostThreads, threads_)) {
        visit(job, threads_);
      } else {
        others.push_back(&job), ids += job.count();
      }
    }
    std::vector<std::exception_ptr> errors(others.size());
    ParallelFor(others.size(), Workers(1 + ids / kChunkIds, threads_), [&](int64_t i, int) {
      try {
        visit(*others[i], 1);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  }

  const std::vector<Described> variables_;
  const Shape axes_, sorted_, bagged_, scaled_;
  const int bags_, threads_;
};

}  // namespace

void RegisterGroupOp() {
  Register<GroupOp>(
      "TsoGroup", /*stateful=*/false,
      {"indices: Tindices", "values: Tvalues", "bags: B * int32", "scales: Tscales"},
      {"ids: N * int64", "starts: N * int32", "order: N * int32", "ordered_scales: Tscales"},
      {"N: int >= 1", "B: int >= 0", "Tindices: list(type)", "Tvalues: list(type)",
       "Tscales: list(type) >= 0", TSO_MANY_VARIABLES, "axes: list(int)", "sorted: list(int)",
       "bagged: list(int)", "scaled: list(int)"});
}

}  // namespace tso
