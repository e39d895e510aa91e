// A hash table in an array of int32. The twin of backends/portable/buckets.py, which describes it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/work.h"

namespace tso {

// Calls `visit(i)` for each i below `count`, on all threads, some time after `prefetch(i)`.
template <class Fetch, class Visit>
void ForEachKey(int64_t count, int threads, const Fetch& prefetch, const Visit& visit) {
  constexpr int64_t kAhead = 16;
  const auto some = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end + kAhead; ++i) {
      if (i < end) prefetch(i);
      if (i >= begin + kAhead) visit(i - kAhead);
    }
  };
  Run({ByRows(count, 1, some)}, threads);
}

struct Buckets {
  static constexpr int kSize = 8;
  struct Item {
    uint64_t hash;
    int32_t value;
  };

  Buckets(int32_t* entries, int64_t buckets, int32_t most)
      : entries(entries), half(buckets / 2), most(most), bits(32 - __builtin_clz(most | 1)) {}

  int32_t* Bucket(uint64_t hash, int side) const {
    const uint64_t word = side ? hash & 0x7fffffff : hash >> 33;
    return entries + kSize * (side * half + (word * half >> 31));
  }
  int32_t* Place(uint64_t hash, int slot) const {
    return Bucket(hash, slot / kSize) + slot % kSize;
  }
  int32_t Tag(uint64_t hash) const { return hash * 0x9e3779b97f4a7c15 >> 33 >> bits << bits; }

  [[gnu::always_inline]] void Prefetch(uint64_t hash) const {
    for (int side : {0, 1}) __builtin_prefetch(Bucket(hash, side));
    asm volatile("");  // Or GCC drops calls to functions that do nothing but prefetch.
  }

  // The values of all entries with the hash's tag, or-ed: nearly always there is at most one.
  uint32_t Guess(uint64_t hash) const {
    const int32_t *first = Bucket(hash, 0), *second = Bucket(hash, 1);
    const uint32_t tag = Tag(hash);
    uint32_t guess = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kSize; ++i) {
      const uint32_t a = first[i] ^ tag, b = second[i] ^ tag;
      guess |= (a >> bits ? 0 : a) | (b >> bits ? 0 : b);
    }
    return guess;
  }

  // The first entry that has the hash's tag and a value that `accept` takes, or null.
  template <class Accept>
  int32_t* Find(uint64_t hash, const Accept& accept) const {
    if (Guess(hash) == 0) return nullptr;
    for (int slot = 0; slot < 2 * kSize; ++slot) {
      const int32_t value = *Place(hash, slot) ^ Tag(hash);
      if (value > 0 && value <= most && accept(value)) return Place(hash, slot);
    }
    return nullptr;
  }

  void Remove(const std::vector<Item>& items, int threads) const {
    std::vector<int32_t*> places(items.size());
    ForEachKey(
        items.size(), threads, [&](int64_t i) { Prefetch(items[i].hash); },
        [&](int64_t i) {
          places[i] = Find(items[i].hash, [&](int32_t value) { return value == items[i].value; });
        });
    for (int32_t* place : places) {
      if (place != nullptr) *place = 0;
    }
  }

  // Inserts the items, and returns the positions of those that found no room. If `step` is given,
  // none is refused.
  std::vector<int64_t> Insert(const std::vector<Item>& items, std::optional<int64_t> step,
                              int threads) const {
    struct Pick {
      int64_t item;
      int32_t* place;
      int32_t seen;
    };
    std::vector<Pick> waiting(items.size());
    for (size_t i = 0; i < items.size(); ++i) waiting[i].item = i;
    std::vector<int64_t> refused;
    while (!waiting.empty()) {
      ForEachKey(
          waiting.size(), threads, [&](int64_t i) { Prefetch(items[waiting[i].item].hash); },
          [&](int64_t i) {
            const uint64_t hash = items[waiting[i].item].hash;
            int32_t* place = FreePlace(hash);
            if (place == nullptr && step) place = Place(hash, (hash + *step) % (2 * kSize));
            waiting[i].place = place, waiting[i].seen = place ? *place : 0;
          });
      size_t left = 0;
      for (const Pick& pick : waiting) {
        if (pick.place == nullptr) {
          refused.push_back(pick.item);
        } else if (*pick.place == pick.seen) {
          *pick.place = Tag(items[pick.item].hash) + items[pick.item].value;
        } else {
          waiting[left++] = pick;
        }
      }
      waiting.resize(left);
    }
    return refused;
  }

  int32_t* entries;
  uint64_t half;
  int32_t most;
  int bits;

 private:
  // The first free entry of the emptier bucket, or null.
  int32_t* FreePlace(uint64_t hash) const {
    uint32_t free[2] = {};
    int room[2] = {};
    for (int side : {0, 1}) {
      const int32_t* bucket = Bucket(hash, side);
      for (int i = 0; i < kSize; ++i) {
        free[side] |= (bucket[i] == 0) << i, room[side] += bucket[i] == 0;
      }
    }
    const int side = room[1] > room[0];
    return free[side] ? Bucket(hash, side) + __builtin_ctz(free[side]) : nullptr;
  }
};

}  // namespace tso
