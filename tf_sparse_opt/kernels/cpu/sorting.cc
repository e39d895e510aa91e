#include "tf_sparse_opt/kernels/cpu/sorting.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

namespace tso {
namespace {

constexpr int kLabelBits = 31, kMostDigitBits = 11;

int Bits(uint64_t number) { return number == 0 ? 0 : 64 - __builtin_clzll(number); }

// A key is an id followed by its label. Only the digits that an id can have are sorted.
template <class Key>
class Sorter : public Groups {
 public:
  Sorter(int32_t count, int threads)
      : count_(count),
        threads_(threads),
        chunks_(Workers(std::max<int64_t>(count / kChunkIds, 1), threads)),
        keys_(new Key[count]),
        before_(chunks_ + 1) {}

  template <class KeyAt>
  void Sort(int id_bits, const KeyAt& key_at) {
    const int widest = std::clamp(Bits(count_), 4, kMostDigitBits);
    const int passes = std::max((id_bits + widest - 1) / widest, 1);
    const int bits = (id_bits + passes - 1) / passes;
    Pass(kLabelBits, bits, key_at, keys_.get());
    std::unique_ptr<Key[]> other(passes > 1 ? new Key[count_] : nullptr);
    for (int pass = 1; pass < passes; ++pass) {
      const auto from = [keys = keys_.get()](int64_t i) { return keys[i]; };
      Pass(kLabelBits + pass * bits, bits, from, other.get());
      keys_.swap(other);
    }
    CountGroups();
  }

  int32_t size() const override { return before_.back(); }

  void Write(int64_t* ids, int32_t* starts, int32_t* order) const override {
    const Key* const keys = keys_.get();
    ForEachChunk([=](int64_t chunk, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) order[i] = keys[i] & ((Key{1} << kLabelBits) - 1);
      // Whether an id is new cannot be predicted, so each is written, and a repeat is overwritten.
      int64_t next = before_[chunk], last = IdBefore(begin);
      for (int64_t i = begin, stop = before_[chunk + 1]; next < stop; ++i) {
        const int64_t id = keys[i] >> kLabelBits;
        ids[next] = id, starts[next] = i;
        next += id != std::exchange(last, id);
      }
    });
    starts[size()] = count_;
  }

 private:
  int64_t IdBefore(int64_t i) const { return i == 0 ? -1 : int64_t(keys_[i - 1] >> kLabelBits); }

  void CountGroups() {
    const Key* const keys = keys_.get();
    ForEachChunk([&](int64_t chunk, int64_t begin, int64_t end) {
      int32_t groups = 0;
      for (int64_t i = begin, last = IdBefore(begin); i < end; ++i) {
        const int64_t id = keys[i] >> kLabelBits;
        groups += id != std::exchange(last, id);
      }
      before_[chunk + 1] = groups;
    });
    std::partial_sum(before_.begin(), before_.end(), before_.begin());
  }

  template <class Body>
  void ForEachChunk(const Body& body) const {
    ParallelFor(chunks_, threads_, [&](int64_t chunk, int) {
      body(chunk, count_ * chunk / chunks_, count_ * (chunk + 1) / chunks_);
    });
  }

  // A stable counting sort by one digit.
  template <class KeyAt>
  void Pass(int shift, int bits, const KeyAt& key_at, Key* to) const {
    const int64_t digits = 1 << bits;
    std::vector<int32_t> places(chunks_ * digits);
    const auto for_each_key = [&](const auto& visit) {
      ForEachChunk([&, key_at, shift, digits](int64_t chunk, int64_t begin, int64_t end) {
        int32_t next[1 << kMostDigitBits];
        std::copy_n(&places[chunk * digits], digits, next);
        for (int64_t i = begin; i < end; ++i) {
          const Key key = key_at(i);
          visit(key, next[static_cast<int64_t>(key >> shift) & (digits - 1)]++);
        }
        std::copy_n(next, digits, &places[chunk * digits]);
      });
    };
    for_each_key([](Key, int32_t) {});
    for (int64_t digit = 0, total = 0; digit < digits; ++digit) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const int32_t size = std::exchange(places[chunk * digits + digit], total);
        total += size;
      }
    }
    // Lines that are not in the cache arrive far sooner in order than as the keys ask for them.
    if (chunks_ == 1) std::fill_n(to, count_, Key{});
    for_each_key([to](Key key, int32_t place) { to[place] = key; });
  }

  const int64_t count_;
  const int threads_, chunks_;
  std::unique_ptr<Key[]> keys_;
  std::vector<int32_t> before_;  // The groups that begin before each chunk.
};

}  // namespace

std::unique_ptr<Groups> SortIntoGroups(const int64_t* ids, const int32_t* labels, int32_t count,
                                       int64_t limit, int threads) {
  const int id_bits = Bits(std::max<int64_t>(limit - 1, 0));
  const auto run = [&](auto zero) -> std::unique_ptr<Groups> {
    using Key = decltype(zero);
    auto sorter = std::make_unique<Sorter<Key>>(count, threads);
    sorter->Sort(id_bits, [ids, labels](int64_t i) {
      return static_cast<Key>(ids[i]) << kLabelBits | (labels != nullptr ? labels[i] : i);
    });
    return sorter;
  };
  return id_bits + kLabelBits < 64 ? run(uint64_t{}) : run(static_cast<unsigned __int128>(0));
}

}  // namespace tso
