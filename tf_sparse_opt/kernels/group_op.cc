// TsoGroup: checks a sparse gradient, and finds which of its entries share an index.
//
// Entries order[starts[u]] ... order[starts[u + 1] - 1] all have the index ids[u], and keep the
// order that they had in the gradient. The ids come in order of first appearance, or sorted.
#include <climits>
#include <random>

#include "op.h"

namespace tso {
namespace {

// Drawn afresh in each process, so that no set of ids collides every time. No result depends on it.
uint64_t Salt() {
  static const uint64_t salt = uint64_t{std::random_device()()} << 32 | std::random_device()();
  return salt;
}

// Numbers the distinct indices in order of first appearance. Returns how many there are.
// `ids` has room for one more element at each end.
template <class Index>
int32_t Number(const Index* indices, int32_t count, int64_t* ids, int32_t* group_of) {
  const size_t places = size_t{4} * count;
  std::vector<int32_t> table(places);  // A group's number plus one; zero is free.
  const uint64_t salt = Salt();
  int32_t groups = 0;
  for (int32_t i = 0; i < count; ++i) {
    const int64_t id = indices[i];
    const uint64_t mixed = (id ^ salt) * 0x9e3779b97f4a7c15;
    const uint64_t hash = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    size_t at = static_cast<unsigned __int128>(hash) * places >> 64;
    // Whether an id is new cannot be predicted, so nothing branches on it: a free place matches.
    ids[-1] = ids[groups] = id;
    while (ids[table[at] - 1] != id) at = at + 1 == places ? 0 : at + 1;
    const int32_t is_new = table[at] == 0;
    groups += is_new;
    table[at] += groups & -is_new;
    group_of[i] = table[at] - 1;
  }
  return groups;
}

// Renumbers the groups so that their ids ascend.
void SortGroups(int32_t groups, int32_t count, int64_t* ids, int32_t* group_of) {
  std::vector<std::pair<int64_t, int32_t>> sorted(groups);
  for (int32_t u = 0; u < groups; ++u) sorted[u] = {ids[u], u};
  std::sort(sorted.begin(), sorted.end());
  std::vector<int32_t> rank(groups);
  for (int32_t u = 0; u < groups; ++u) {
    ids[u] = sorted[u].first;
    rank[sorted[u].second] = u;
  }
  for (int32_t i = 0; i < count; ++i) group_of[i] = rank[group_of[i]];
}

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
    const std::unique_ptr<int64_t[]> padded_ids(new int64_t[int64_t{count} + 2]);
    int64_t* const ids = padded_ids.get() + 1;
    const std::unique_ptr<int32_t[]> group_of(new int32_t[count]);
    const int32_t groups = indices.dtype() == TF_INT32
                               ? Number(indices.data<int32_t>(), count, ids, group_of.get())
                               : Number(indices.data<int64_t>(), count, ids, group_of.get());
    const uint64_t limit = shape_[axis_];
    const int64_t* bad = std::find_if(ids, ids + groups, [&](uint64_t id) { return id >= limit; });
    if (bad != ids + groups) {
      Require(false, "Index ", *bad, " is out of range for variable '", name_, "', which has ",
              shape_[axis_], axis_ == 0 ? " rows." : " columns.");
    }
    if (sorted_) SortGroups(groups, count, ids, group_of.get());

    std::copy_n(ids, groups, call.Output(0, TF_INT64, {groups}).data<int64_t>());
    int32_t* starts = call.Output(1, TF_INT32, {groups + 1}).data<int32_t>();
    int32_t* order = call.Output(2, TF_INT32, {count}).data<int32_t>();
    std::fill_n(starts, groups + 1, 0);
    for (int32_t i = 0; i < count; ++i) ++starts[group_of[i]];
    std::partial_sum(starts, starts + groups + 1, starts);
    for (int32_t i = count; i-- > 0;) order[--starts[group_of[i]]] = i;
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
