// TsoAdmit: a keyed lookup in training. See `Backend.admit` in backends/protocol.py.
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/key_map.h"
#include "tf_sparse_opt/kernels/tf/variables.h"

namespace tso {
namespace {

constexpr int64_t kMostInt32 = INT32_MAX;
enum Input { kHeader, kKeys, kStamps, kIndex, kCounters, kBatch, kExempt };

class AdmitOp {
 public:
  explicit AdmitOp(const Attributes& attributes)
      : width_(attributes.Int("width")), threads_(Threads(attributes)) {
    const std::string evict = attributes.String("evict");
    policy_.min_count = attributes.Int("min_count");
    policy_.evict = evict == "lru"   ? KeyMap::Evict::kLru
                    : evict == "lfu" ? KeyMap::Evict::kLfu
                                     : KeyMap::Evict::kNone;
    if (const int64_t idle = attributes.Int("max_idle_steps"); idle >= 0) {
      policy_.max_idle_steps = std::min(idle, KeyMap::kMostSteps);
    }
    for (int64_t key : attributes.Ints("mask_key")) policy_.mask_key = key;
    Require(attributes.Int("N") == kBatch, "Expected the variables of a map of keys.");
    Require(std::max(width_, policy_.min_count) <= kMostInt32, "An attribute is too large.");
  }

  void Compute(Call& call) {
    const Tensor batch = call.Input(kBatch), exempt = call.Input(kExempt);
    Require(batch.size() <= kMostInt32, "A lookup takes at most ", kMostInt32, " keys.");
    const std::vector<Tensor>& variables = call.Variables(kBatch);
    const KeyMap map = Take(variables);
    const Tensor ids = call.Output(0, TF_INT64, batch.shape());
    const int64_t* const first = exempt.data<int64_t>();
    const KeyMap::Admission done = map.Admit(batch.data<int64_t>(), batch.size(),
                                             {first, first + exempt.size()}, ids.data<int64_t>());
    *variables[kHeader].data<KeyMap::Header>() = done.header;
    const int64_t count = done.rows.size();
    int output = 0;
    for (const auto* each : {&done.keys, &done.rows, &done.old_keys, &done.old_stamps}) {
      std::copy_n(each->data(), count, call.Output(++output, TF_INT64, {count}).data<int64_t>());
    }
    map.Draw(done.keys, width_, call.Output(++output, TF_FLOAT, {count, width_}).data<float>());
    *call.Output(++output, TF_INT64, {}).data<int64_t>() = done.turned_away;
  }

 private:
  KeyMap Take(const std::vector<Tensor>& variables) {
    const auto require = [](bool condition) {
      Require(condition,
              "These are not the weights of a map of keys. If its layer has been resized since "
              "this function was traced, make a new `tf.function`.");
    };
    for (int i = 0; i < kBatch; ++i) {
      const Shape shape = variables[i].shape();
      require(variables[i].dtype() == (i < kIndex ? TF_INT64 : TF_INT32));
      require(shape.size() == (i < kIndex ? 1 : 2) && shape[0] >= 2 && shape[0] <= kMostInt32);
      require(i < kIndex || shape[1] == Buckets::kSize);
      huge_pages_.Notice(i, variables[i].data(), variables[i].bytes());
    }
    const int64_t rows = variables[kKeys].size(), capacity = rows - KeyMap::kFirst;
    require(variables[kHeader].bytes() == sizeof(KeyMap::Header));
    const KeyMap::Header header = *variables[kHeader].data<KeyMap::Header>();
    require(variables[kStamps].size() == rows && header.used >= 0 && header.used <= capacity);
    require(header.step > 0 && header.step < KeyMap::kMostSteps);
    const auto buckets = [&](Input input, int64_t most) {
      return Buckets(variables[input].data<int32_t>(), variables[input].shape()[0], most);
    };
    return {header,
            policy_,
            capacity,
            variables[kKeys].data<int64_t>(),
            variables[kStamps].data<int64_t>(),
            buckets(kIndex, rows - 1),
            buckets(kCounters, policy_.min_count - 1),
            threads_};
  }

  const int64_t width_;
  const int threads_;
  KeyMap::Policy policy_;
  HugePages huge_pages_;
};

}  // namespace

void RegisterAdmitOp() {
  Register<AdmitOp>(
      "TsoAdmit", /*stateful=*/true, {"variables: N * resource", "batch: int64", "exempt: int64"},
      {"ids: int64", "keys: int64", "rows: int64", "old_keys: int64", "old_stamps: int64",
       "draws: float", "turned_away: int64"},
      {"N: int >= 1", "min_count: int >= 1", "evict: {'', 'lru', 'lfu'}", "max_idle_steps: int",
       "mask_key: list(int)", "width: int >= 0", "threads: int >= 0"});
}

}  // namespace tso
