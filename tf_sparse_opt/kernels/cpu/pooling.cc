#include "tf_sparse_opt/kernels/cpu/pooling.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/current_rows.h"
#include "tf_sparse_opt/kernels/cpu/simd.h"
#include "tf_sparse_opt/kernels/cpu/work.h"

namespace tso {
namespace {

constexpr int64_t kRowsAhead = 32;

// The first bag of a task. Each bag is summed by one thread, in order.
int64_t FirstBag(const Bags& bags, int64_t task, int64_t tasks) {
  if (bags.splits == nullptr) return ShareOf(bags.count, task, tasks);
  const int64_t target = ShareOf(bags.entries + bags.count, task, tasks);
  const auto before = [&](const int64_t& start) { return start + (&start - bags.splits) < target; };
  return std::partition_point(bags.splits, bags.splits + bags.count, before) - bags.splits;
}

// Calls `body(bag, row_of, spare)` for each bag, in parallel. `row_of(entry, width)` must be asked
// in ascending order. `spare` has room for one row.
template <class T, class Body>
void ForEachBag(const IdleRows<T>& table, const Bags bags, int threads, const Body& body) {
  const int64_t width = table.width;
  const int64_t work = (bags.entries + bags.count) * std::max<int64_t>(width, 16);
  const int64_t tasks = std::min(bags.count, 1 + work / kTaskElements);
  const int64_t room = width + kCacheLine;
  std::vector<T> scratch(room * Workers(tasks, threads));
  const auto readers = MakeReaders(Workers(tasks, threads), table, bags.ids, bags.entries);

  ParallelFor(tasks, threads, [&](int64_t task, int worker) {
    const int64_t first = FirstBag(bags, task, tasks), last = FirstBag(bags, task + 1, tasks);
    const int64_t begin = bags.Start(first), end = bags.Start(last);
    T* const spare = scratch.data() + room * worker;
    const auto run = [&](const auto& row_of) {
      for (int64_t bag = first; bag < last; ++bag) body(bag, row_of, spare);
    };
    Vectorised([&] {
      if (!readers.empty()) {
        CurrentRows<T>& reader = *readers[worker];
        reader.Begin(begin, end);
        return run([&](int64_t entry, int64_t width) { return reader(entry, width); });
      }
      WithType<T>(table.dtype, table.weights, [&](const auto* data) {
        const auto prefetch = [&](int64_t entry, int64_t width) {
          if (entry < end) Prefetch(data + bags.ids[entry] * width, width * sizeof *data);
        };
        for (int64_t i = 0; i < kRowsAhead; ++i) prefetch(begin + i, width);
        run([&](int64_t entry, int64_t width) {
          prefetch(entry + kRowsAhead, width);
          return data + bags.ids[entry] * width;
        });
      });
    });
  });
}

// Writes the weighted sum of a bag's rows, and calls `visit(entry, row)` for each unmasked id.
template <class T, class RowOf, class Visit>
void SumBag(const Bags& bags, int64_t bag, const T* weights, int64_t width, const RowOf& row_of,
            T* __restrict sum, const Visit& visit) {
  std::fill_n(sum, width, T(0));
  for (int64_t entry = bags.Start(bag), end = bags.Start(bag + 1); entry < end; ++entry) {
    const auto* __restrict row = row_of(entry, width);
    if (!bags.Counts(entry)) continue;
    const T weight = weights != nullptr ? weights[entry] : 1;
    for (int64_t i = 0; i < width; ++i) sum[i] += weight * static_cast<T>(row[i]);
    visit(entry, row);
  }
}

// A dot product, summed in a fixed number of lanes so that every instruction set gives the same
// bits.
template <class T, class V>
T Dot(const T* a, const V* b, int64_t size) {
  constexpr int kLanes = 8;
  T lanes[kLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma omp simd
    for (int k = 0; k < kLanes; ++k) lanes[k] += a[i + k] * static_cast<T>(b[i + k]);
  }
  for (T lane : lanes) total += lane;
  for (; i < size; ++i) total += a[i] * static_cast<T>(b[i]);
  return total;
}

}  // namespace

template <class T>
void Pool(const IdleRows<T>& table, const Bags& bags, const T* weights, T* sums, int threads) {
  const int64_t width = table.width;
  ForEachBag(table, bags, threads, [=](int64_t bag, const auto& row_of, T*) {
    const auto sum_into = [&](int64_t size, T* sum) {
      SumBag(bags, bag, weights, size, row_of, sum, [](int64_t, const auto*) {});
    };
    const auto sum_at = [&](auto size) {
      T sum[size.value];
      sum_into(size, sum);
      std::copy_n(sum, size.value, sums + bag * width);
    };
    if (!AtUsualWidth<T>(width, sum_at)) sum_into(width, sums + bag * width);
  });
}

template <class T>
bool PoolDots(const IdleRows<T>& table, const Bags& bags, const T* weights, const T* sums,
              const T* gradient, T* dots, int threads) {
  const int64_t width = table.width;
  std::atomic<bool> same{true};
  std::fill_n(dots, bags.entries, T(0));
  ForEachBag(table, bags, threads, [&](int64_t bag, const auto& row_of, T* sum) {
    SumBag(bags, bag, weights, width, row_of, sum, [&](int64_t entry, const auto* row) {
      dots[entry] = Dot(gradient + bag * width, row, width);
    });
    const auto equal = [](T a, T b) { return a == b || (a != a && b != b); };
    if (!std::equal(sum, sum + width, sums + bag * width, equal)) same = false;
  });
  return same;
}

int64_t CountEntries(const Bags& bags) {
  return bags.entries - (bags.mask_zero ? std::count(bags.ids, bags.ids + bags.entries, 0) : 0);
}

void ListEntries(const Bags& bags, int64_t* ids, int32_t* bag_of, int32_t* places) {
  if (!bags.mask_zero) {
    for (int64_t bag = 0; bag < bags.count; ++bag) {
      std::fill(bag_of + bags.Start(bag), bag_of + bags.Start(bag + 1), bag);
    }
    return;
  }
  for (int64_t bag = 0, kept = 0; bag < bags.count; ++bag) {
    for (int64_t entry = bags.Start(bag), end = bags.Start(bag + 1); entry < end; ++entry) {
      if (!bags.Counts(entry)) continue;
      if (places != nullptr) places[kept] = entry;
      ids[kept] = bags.ids[entry];
      bag_of[kept++] = bag;
    }
  }
}

template void Pool(const IdleRows<float>&, const Bags&, const float*, float*, int);
template void Pool(const IdleRows<double>&, const Bags&, const double*, double*, int);
template bool PoolDots(const IdleRows<float>&, const Bags&, const float*, const float*,
                       const float*, float*, int);
template bool PoolDots(const IdleRows<double>&, const Bags&, const double*, const double*,
                       const double*, double*, int);

}  // namespace tso
