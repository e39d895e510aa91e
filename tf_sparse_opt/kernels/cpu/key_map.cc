// The twin of backends/portable/keys.py.
//
// All threads probe the buckets and read the stamps. What depends on the order of the keys is then
// done by one, so that the results are the same with any number.
#include "tf_sparse_opt/kernels/cpu/key_map.h"

#include <algorithm>
#include <limits>

#include "tf_sparse_opt/kernels/cpu/simd.h"

namespace tso {
namespace {

constexpr int64_t kBlock = 16, kFewestBlocks = 512;
constexpr int64_t kNotTaken = std::numeric_limits<int64_t>::max();

// A distinct key of the batch that has no live row.
struct Newcomer {
  int64_t key;
  uint64_t hash;
  int64_t sightings = 0;
  int64_t id = KeyMap::kUnknown;
  int32_t* counter = nullptr;
};

int64_t StepOf(int64_t stamp) { return stamp >> (KeyMap::kCountBits + 1); }
int64_t CountOf(int64_t stamp) { return stamp & (KeyMap::kMark - 1); }
int64_t WithStep(int64_t stamp, int64_t step) {
  return step * KeyMap::kOneStep + (stamp & (KeyMap::kOneStep - 1));
}
int64_t WithMoreSightings(int64_t stamp, int64_t more) {
  return stamp + std::min(more, KeyMap::kMark - 1 - CountOf(stamp));
}

// The earliest step in which a key may last have been seen without having expired by now.
int64_t Horizon(const KeyMap& map) {
  const std::optional<int64_t>& idle = map.policy.max_idle_steps;
  return idle ? std::max<int64_t>(map.header.step - 1 - *idle, 1) : 1;
}

// The row that the index has for a key, expired or not; otherwise 0.
int32_t RowOf(const KeyMap& map, int64_t key, uint64_t hash) {
  const int32_t* entry = map.index.Find(hash, [&](int32_t row) { return map.keys[row] == key; });
  return entry ? *entry ^ map.index.Tag(hash) : 0;
}

// Stamps the live keys of part of a batch. Each stage fetches what the next one reads.
void FindSome(const KeyMap& map, const int64_t* batch, int64_t count, int64_t* ids) {
  constexpr int64_t kAhead = 32, kRing = 4 * kAhead;
  const int64_t step = map.header.step, horizon = Horizon(map);
  const Buckets index = map.index;
  uint64_t hashes[kRing];
  uint32_t guesses[kRing];
  for (int64_t i = 0; i < count + 2 * kAhead; ++i) {
    if (i < count) index.Prefetch(hashes[i % kRing] = map.Hash(batch[i]));
    if (const int64_t j = i - kAhead; j >= 0 && j < count) {
      const uint32_t row = guesses[j % kRing] =
          std::min<uint32_t>(index.Guess(hashes[j % kRing]), index.most);
      __builtin_prefetch(map.keys + row);
      __builtin_prefetch(map.stamps + row);
    }
    const int64_t k = i - 2 * kAhead;
    if (k < 0) continue;
    if (batch[k] == map.policy.mask_key) {
      ids[k] = KeyMap::kPadding;
      continue;
    }
    int64_t row = guesses[k % kRing];
    if (row != 0 && (map.keys[row] != batch[k] || batch[k] == 0)) {  // A vacant row has key 0.
      row = RowOf(map, batch[k], hashes[k % kRing]);
    }
    // Threads that meet at a stamp write the same.
    const int64_t stamp = __atomic_load_n(map.stamps + row, __ATOMIC_RELAXED);
    const bool is_live = row >= KeyMap::kFirst && StepOf(stamp) >= horizon;
    if (is_live && StepOf(stamp) != step) {
      __atomic_store_n(map.stamps + row, WithStep(stamp, step), __ATOMIC_RELAXED);
    }
    ids[k] = is_live ? row : int64_t{KeyMap::kUnknown};
  }
}

// The newcomers in the order of their first sighting. `sightings` gets the position of each in
// the batch, and which newcomer it is.
std::vector<Newcomer> Newcomers(const KeyMap& map, const int64_t* batch, int64_t count,
                                const int64_t* ids,
                                std::vector<std::pair<int64_t, int64_t>>& sightings) {
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] == KeyMap::kUnknown) sightings.emplace_back(i, 0);
  }
  size_t size = 1;
  while (size < 4 * sightings.size()) size *= 2;
  std::vector<int32_t> seen(size, -1);
  std::vector<Newcomer> newcomers;
  newcomers.reserve(sightings.size());
  for (auto& [position, which] : sightings) {
    const int64_t key = batch[position];
    const uint64_t hash = map.Hash(key);
    size_t at = hash & (size - 1);
    while (seen[at] >= 0 && newcomers[seen[at]].key != key) at = (at + 1) & (size - 1);
    if (seen[at] < 0) seen[at] = newcomers.size(), newcomers.push_back({key, hash});
    ++newcomers[which = seen[at]].sightings;
  }
  return newcomers;
}

// Adds the earlier sightings to the newcomers', and returns those that have enough.
std::vector<Newcomer*> Due(const KeyMap& map, std::vector<Newcomer>& newcomers,
                           std::vector<int64_t>& exempt) {
  const Buckets& counters = map.counters;
  if (map.policy.min_count > 1) {
    std::sort(exempt.begin(), exempt.end());
    ForEachKey(
        newcomers.size(), map.threads, [&](int64_t i) { counters.Prefetch(newcomers[i].hash); },
        [&](int64_t i) {
          Newcomer& own = newcomers[i];
          own.counter = counters.Find(own.hash, [](int32_t) { return true; });
          if (own.counter) own.sightings += *own.counter ^ counters.Tag(own.hash);
        });
  }
  std::vector<Newcomer*> due;
  for (Newcomer& own : newcomers) {
    const bool is_due = own.sightings >= map.policy.min_count ||
                        std::binary_search(exempt.begin(), exempt.end(), own.key);
    if (is_due) due.push_back(&own);
  }
  return due;
}

// Frees the counters of the newcomers that got a row, and stores the counts of the others. One that
// was turned away is due again at its next sighting.
void KeepCounts(const KeyMap& map, const std::vector<Newcomer>& newcomers) {
  const Buckets& counters = map.counters;
  std::vector<Buckets::Item> uncounted;
  for (const Newcomer& own : newcomers) {
    const bool has_row = own.id != KeyMap::kUnknown;
    const int32_t count = std::min(own.sightings, map.policy.min_count - 1);
    if (own.counter) *own.counter = has_row ? 0 : counters.Tag(own.hash) + count;
    if (!own.counter && !has_row) uncounted.push_back({own.hash, count});
  }
  counters.Insert(uncounted, map.header.step, map.threads);
}

// A sample of the used rows, from which rows are evicted. It consists of blocks of adjacent rows,
// which wrap around from the last used row to the first.
struct Sample {
  // A sample that has every used row.
  explicit Sample(int64_t used) : used(used), size(used), starts((used + kBlock - 1) / kBlock) {
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = i * kBlock;
  }
  Sample(const KeyMap& map, int64_t blocks)
      : used(map.header.used), size(blocks * kBlock), starts(blocks) {
    const KeyMap::Header& header = map.header;
    const uint64_t seed = Mix64(map.Hash(header.step) + header.admitted + header.turned_away);
    const auto chance = [&](int64_t number) -> int64_t { return Mix64(seed + number) >> 1; };
    for (int64_t i = 0, bound = 0, turn = chance(0) % used; i < blocks; ++i) {
      const int64_t next = (i + 1) * used / blocks;
      starts[i] = (turn + bound + chance(i + 1) % (next - bound - (kBlock - 1))) % used;
      bound = next;
    }
  }

  int64_t Row(size_t i) const {
    const int64_t row = starts[i / kBlock] + i % kBlock;
    return KeyMap::kFirst + (row < used ? row : row - used);
  }

  int64_t used, size;
  std::vector<int64_t> starts;
};

// The worth of each row of the sample: rows of less worth are evicted first. It is `kNotTaken` for
// a row that must not be evicted.
std::vector<int64_t> Worths(const KeyMap& map, const Sample& sample) {
  std::vector<int64_t> worths(sample.size);
  const int64_t horizon = Horizon(map);
  const int64_t spared = map.policy.evict == KeyMap::Evict::kNone ? horizon : map.header.step;
  const int64_t per_count = map.policy.evict == KeyMap::Evict::kLfu ? KeyMap::kMostSteps : 0;
  ForEachKey(
      sample.starts.size(), map.threads,
      [&](int64_t block) { Prefetch(map.stamps + sample.Row(block * kBlock), 8 * kBlock); },
      [&](int64_t block) {
        for (int64_t i = block * kBlock; i < std::min(sample.size, (block + 1) * kBlock); ++i) {
          const int64_t stamp = map.stamps[sample.Row(i)], step = StepOf(stamp);
          const int64_t worth = step >= horizon ? step + CountOf(stamp) * per_count : 0;
          worths[i] = step < spared ? worth : kNotTaken;
        }
      });
  return worths;
}

// Returns the highest worth among the `wanted` rows of least worth, and how many of those rows have
// it. Few rows are wanted of many, so a bound from some of the rows first sets most of them aside.
std::pair<int64_t, int64_t> Threshold(const std::vector<int64_t>& worths, int64_t wanted) {
  constexpr size_t kStride = 31;
  std::vector<int64_t> some;
  for (size_t i = 0; i < worths.size(); i += kStride) some.push_back(worths[i]);
  const auto rank = some.begin() + std::min<size_t>(some.size() - 1, wanted / (kStride - 7) + 16);
  std::nth_element(some.begin(), rank, some.end());
  const int64_t bound = *rank;
  int64_t below = 0, at = 0;
  some.resize(worths.size() + 1);
  for (int64_t worth : worths) some[below] = worth, below += worth < bound, at += worth == bound;
  if (below < wanted && below + at >= wanted) return {bound, wanted - below};
  if (below < wanted) {
    some = worths;
  } else {
    some.resize(below);
  }
  const auto last = some.begin() + (wanted - 1);
  std::nth_element(some.begin(), last, some.end());
  return {*last, 1 + std::count(some.begin(), last, *last)};
}

// Chooses up to `count` rows for new keys: first rows that were never used, then the rows of least
// worth in a sample.
std::vector<int64_t> Choose(const KeyMap& map, int64_t count) {
  const int64_t used = map.header.used;
  std::vector<int64_t> rows(std::min(count, map.capacity - used));
  std::iota(rows.begin(), rows.end(), KeyMap::kFirst + used);
  int64_t wanted = count - rows.size();
  if (wanted == 0) return rows;
  const int64_t blocks = std::max(wanted, kFewestBlocks);
  Sample sample = 2 * kBlock * blocks > used ? Sample(used) : Sample(map, blocks);
  std::vector<int64_t> worths = Worths(map, sample);
  const auto eligible = [&] {
    return sample.size - std::count(worths.begin(), worths.end(), kNotTaken);
  };
  int64_t available = eligible();
  if (available < wanted && sample.size < used && map.policy.evict != KeyMap::Evict::kNone) {
    worths = Worths(map, sample = Sample(used)), available = eligible();
  }
  if ((wanted = std::min(wanted, available)) == 0) return rows;
  auto [threshold, ties] = Threshold(worths, wanted);
  for (int64_t i = 0; i < sample.size; ++i) {
    if (worths[i] < threshold || (worths[i] == threshold && ties-- > 0)) {
      rows.push_back(sample.Row(i));
    }
  }
  return rows;
}

// Gives the chosen rows to the first of the newcomers that are due.
void Replace(const KeyMap& map, const std::vector<Newcomer*>& due, KeyMap::Admission& done) {
  const int64_t count = done.rows.size();
  const bool may_expire = map.policy.max_idle_steps.has_value();
  for (auto* each : {&done.keys, &done.old_keys, &done.old_stamps}) each->resize(count);
  std::vector<Buckets::Item> gone((1 + may_expire) * count), come(count);
  ForEachKey(
      count, map.threads, [&](int64_t i) { Prefetch(map.keys + done.rows[i], 8); },
      [&](int64_t i) {
        const int32_t row = done.rows[i];
        done.keys[i] = due[i]->key, come[i] = {due[i]->hash, row};
        done.old_keys[i] = map.keys[row], done.old_stamps[i] = map.stamps[row];
        gone[i] = {map.Hash(map.keys[row]), row};
        if (may_expire) gone[count + i] = {due[i]->hash, RowOf(map, due[i]->key, due[i]->hash)};
      });
  map.index.Remove(gone, map.threads);
  const bool counts = map.policy.evict == KeyMap::Evict::kLfu;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = due[i]->id = done.rows[i];
    const int64_t stamp = WithMoreSightings(KeyMap::kMark, counts ? due[i]->sightings : 0);
    map.keys[row] = due[i]->key, map.stamps[row] = WithStep(stamp, map.header.step);
  }
  done.turned_away = due.size() - count;
  for (int64_t i : map.index.Insert(come, std::nullopt, map.threads)) {
    map.keys[done.rows[i]] = 0, map.stamps[done.rows[i]] = KeyMap::kMark;
    due[i]->id = KeyMap::kUnknown, ++done.turned_away;
  }
}

}  // namespace

KeyMap::Admission KeyMap::Admit(const int64_t* batch, int64_t count, std::vector<int64_t> exempt,
                                int64_t* ids) const {
  const auto find = [&](int64_t begin, int64_t end) {
    Vectorised([&] { FindSome(*this, batch + begin, end - begin, ids + begin); });
  };
  Run({ByRows(count, 1, find)}, threads);
  for (int64_t i = 0; policy.evict == Evict::kLfu && i < count; ++i) {
    if (ids[i] >= kFirst) stamps[ids[i]] = WithMoreSightings(stamps[ids[i]], 1);
  }

  std::vector<std::pair<int64_t, int64_t>> sightings;
  std::vector<Newcomer> newcomers = Newcomers(*this, batch, count, ids, sightings);
  const std::vector<Newcomer*> due = Due(*this, newcomers, exempt);
  Admission done;
  done.rows = Choose(*this, due.size());
  Replace(*this, due, done);
  if (policy.min_count > 1) KeepCounts(*this, newcomers);
  Header& after = done.header = header;
  const int64_t admitted = done.rows.size();
  after.used = std::min(header.used + admitted, capacity);
  after.admitted += admitted, after.marked += admitted, after.turned_away += done.turned_away;
  for (const auto& [position, which] : sightings) {
    ids[position] = newcomers[which].id;
    after.unknown += ids[position] == kUnknown;
  }
  return done;
}

void KeyMap::Draw(const std::vector<int64_t>& of, int64_t width, float* draws) const {
  const auto some = [&](int64_t begin, int64_t end) {
    Vectorised([&, width] {
      for (int64_t i = begin; i < end; ++i) {
        const uint64_t hash = Hash(of[i]);
        const uint32_t start = hash, stride = hash >> 32 | 1;
        float* const row = draws + i * width;
        for (int32_t j = 0, size = width; j < size; ++j) {
          row[j] = (static_cast<int32_t>(Mix(start + stride * j) >> 9) + 0.5f) * 0x1p-23f;
        }
      }
    });
  };
  Run({ByRows(of.size(), width, some)}, threads);
}

}  // namespace tso
