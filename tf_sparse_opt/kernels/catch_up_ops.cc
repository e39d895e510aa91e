// TsoCatchUp and TsoCaughtUp: apply to some rows the idle steps that they have missed.
//
// TsoCatchUp works in place, on distinct rows. TsoCaughtUp is given rows that were gathered, and
// returns them as they would be. Both take the slots, then the stamps; TsoCatchUp then the weights.
// A row's stamp picks its factors. Unless `stamped`, there is one row of factors for each id.
#include "elements.h"
#include "huge_pages.h"
#include "idle_rules.h"
#include "op.h"
#include "simd.h"
#include "thread_pool.h"

namespace tso {
namespace {

enum Input { kIds, kFactors, kStored = 2, kStamp = 2, kEnabled };

template <class T>
struct Rows {
  const int64_t* ids;
  int64_t width;
  const T* factors;
  uint32_t* stamps;  // May be null.
  T* slots[kMaxSlots];
  T* weights;       // The table, or for TsoCaughtUp the output.
  const T* stored;  // Null for TsoCatchUp.
  uint32_t stamp;
};

template <class Rule, class T, size_t... kSlot>
void CatchUpRows(const Rows<T> rows, int64_t begin, int64_t end, std::index_sequence<kSlot...>) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t width = rows.width;
  for (int64_t i = begin; i < end; ++i) {
    if (i + kRowsAhead < end) {
      const int64_t ahead = rows.ids[i + kRowsAhead] * width;
      (Prefetch(rows.slots[kSlot] + ahead, width * sizeof(T)), ...);
      if (rows.stored == nullptr) Prefetch(rows.weights + ahead, width * sizeof(T));
    }
    const int64_t id = rows.ids[i];
    const int64_t history = rows.stamps != nullptr ? rows.stamps[id] : i;
    const T* factors = rows.factors + history * (sizeof(Rule) / sizeof(T));
    const Rule rule = FromCoefficients<Rule>(factors);
    if (rows.stored != nullptr) {
      const auto read = [rule](T& out, T stored, auto... slots) { rule(out = stored, slots...); };
      ForEachElement<T>(width, read, rows.weights + i * width, rows.stored + i * width,
                        static_cast<const T*>(rows.slots[kSlot] + id * width)...);
    } else {
      ForEachElement<T>(width, rule, rows.weights + id * width, rows.slots[kSlot] + id * width...);
      if (rows.stamps != nullptr) rows.stamps[id] = rows.stamp;
    }
  }
}

template <bool kInPlace>
class CatchUpOp {
 public:
  explicit CatchUpOp(const Attributes& attributes)
      : rule_(attributes.String("rule")),
        name_(attributes.String("variable_name")),
        shape_(attributes.Ints("variable_shape")),
        stamped_(attributes.Bool("stamped")),
        variables_(attributes.Int("N")),
        threads_(std::min<int64_t>(attributes.Int("threads"), kMostThreads)) {
    Require(!shape_.empty() && shape_[0] > 0, "Variable '", name_, "' has no rows.");
  }

  void Compute(Call& call) {
    if (kInPlace && !call.Input(variables_ + kEnabled).scalar<bool>()) return;
    call.Input(variables_ + kFactors).dtype() == TF_DOUBLE ? Choose<double>(call)
                                                           : Choose<float>(call);
  }

 private:
  template <class T>
  void Choose(Call& call) {
    bool found = false;
    idle::ForEachRule<T>([&](const char* name, auto rule) {
      if (rule_ != name) return;
      using Rule = decltype(rule);
      constexpr int kSlots = Arity(&Rule::operator()) - 1;
      found = true;
      Run<T>(call, kSlots, sizeof(Rule) / sizeof(T), [](const Rows<T>& rows, int64_t b, int64_t e) {
        Vectorised([&] { CatchUpRows<Rule>(rows, b, e, std::make_index_sequence<kSlots>()); });
      });
    });
    Require(found, "No closed form is called '", rule_, "'.");
  }

  template <class T>
  void Run(Call& call, int slots, int64_t fields,
           void (*catch_up)(const Rows<T>&, int64_t, int64_t)) {
    const Tensor ids = call.Input(variables_ + kIds), factors = call.Input(variables_ + kFactors);
    const int64_t count = ids.size(), histories = factors.size() / fields;
    Require(variables_ == slots + stamped_ + kInPlace && (stamped_ || histories == count) &&
                factors.shape() == Shape{histories, fields},
            "The slots or factors of variable '", name_, "' do not fit '", rule_, "'.");
    const std::vector<Tensor>& variables = call.Variables(variables_, variables_, kInPlace);
    for (int i = 0; i < variables_; ++i) {
      const bool is_stamps = stamped_ && i == slots;
      Require(variables[i].shape() == (is_stamps ? Shape{shape_[0]} : shape_) &&
                  variables[i].dtype() == (is_stamps ? TF_UINT32 : factors.dtype()),
              "Variable '", name_, "' or one of its slots has the wrong shape or dtype.");
      huge_pages_.Notice(i, variables[i].data(), variables[i].bytes());
    }

    Rows<T> rows{};
    rows.ids = ids.data<int64_t>();
    rows.width = std::accumulate(shape_.begin() + 1, shape_.end(), int64_t{1}, std::multiplies<>());
    rows.factors = factors.data<T>();
    if (stamped_) rows.stamps = variables[slots].data<uint32_t>();
    for (int s = 0; s < slots; ++s) rows.slots[s] = variables[s].data<T>();
    bool fits = true;
    for (int64_t i = 0; fits && i < count; ++i) {
      fits = rows.ids[i] >= 0 && rows.ids[i] < shape_[0] &&
             (!stamped_ || rows.stamps[rows.ids[i]] < histories);
    }
    Require(fits, "An index or stamp of variable '", name_, "' is out of range.");

    if constexpr (kInPlace) {
      rows.weights = variables.back().data<T>();
      rows.stamp = call.Input(variables_ + kStamp).scalar<uint32_t>();
      Require(!stamped_ || rows.stamp < histories, "The stamp is out of range.");
    } else {
      const Tensor stored = call.Input(variables_ + kStored);
      Shape expected = shape_;
      expected[0] = count;
      Require(stored.shape() == expected, "Expected rows of shape ", expected);
      rows.weights = call.Output(0, stored.dtype(), expected).data<T>();
      rows.stored = stored.data<T>();
      if (stored.size() == 0) return;
    }
    const int64_t share = 1 + (1 << 15) / std::max<int64_t>(rows.width, 32);
    ParallelFor((count + share - 1) / share, threads_, [&](int64_t task, int) {
      catch_up(rows, task * share, std::min(count, (task + 1) * share));
    });
  }

  const std::string rule_, name_;
  const Shape shape_;
  const bool stamped_;
  const int variables_, threads_;
  HugePages huge_pages_;
};

}  // namespace

void RegisterCatchUpOps() {
  const Specs attributes = {
      "N: int >= 1",           "T: {float, double}",        "rule: string",     "stamped: bool",
      "variable_name: string", "variable_shape: list(int)", "threads: int >= 0"};
  Register<CatchUpOp<true>>(
      "TsoCatchUp", /*stateful=*/true,
      {"variables: N * resource", "ids: int64", "factors: T", "stamp: uint32", "enabled: bool"}, {},
      attributes);
  Register<CatchUpOp<false>>("TsoCaughtUp", /*stateful=*/true,
                             {"variables: N * resource", "ids: int64", "factors: T", "stored: T"},
                             {"rows: T"}, attributes);
}

}  // namespace tso
