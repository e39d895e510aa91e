#include "tf_sparse_opt/kernels/cpu/lookup.h"

#include <algorithm>
#include <cstring>

#include "tf_sparse_opt/kernels/cpu/current_rows.h"
#include "tf_sparse_opt/kernels/cpu/half_rows.h"
#include "tf_sparse_opt/kernels/cpu/work.h"

namespace tso {
namespace {

// The stored weights of a row, in place or widened into `buffer`.
template <class T>
const T* Weights(const IdleRows<T>& rows, int64_t offset, [[maybe_unused]] T* buffer) {
  if constexpr (std::is_same_v<T, float>) {
    if (rows.dtype != kDtype<T>) {
      Widen(rows.dtype, rows.weights, offset, rows.width, buffer);
      return buffer;
    }
  }
  return static_cast<const T*>(rows.weights) + offset;
}

// Sets each of `to` to `change(arrays[i]...)`. The first array may be `to` itself.
template <class T, class Change, class... Arrays>
void Map(int64_t size, T* to, const Change change, const Arrays*... arrays) {
  ForEachElement<T>(size, [=](T& out, auto... in) { out = change(in...); }, to, arrays...);
}

template <class T>
void CopyRows(const IdleRows<T> rows, const int64_t* ids, int64_t begin, int64_t end, void* to) {
  constexpr int64_t kRowsAhead = 24;
  const int64_t bytes = rows.width * (rows.dtype == kDtype<T> ? sizeof(T) : 2);
  for (int64_t i = begin - kRowsAhead; i < end; ++i) {
    if (i + kRowsAhead < end) rows.PrefetchWeights(ids[i + kRowsAhead]);
    if (i < begin) continue;
    std::memcpy(static_cast<char*>(to) + i * bytes,
                static_cast<const char*>(rows.weights) + ids[i] * bytes, bytes);
  }
}

}  // namespace

template <class T>
void ReadCaughtUp(const IdleRows<T>& rows, int64_t id, T* to) {
  Vectorised([&rows, id, to] {
    const float stamp = rows.stamps[id];
    auto factors = FromCoefficients<idle::Factors<T>>(rows.FactorsOf(stamp));
    const bool moves = rows.m != nullptr && factors.Pulls() && !idle::IsAtRest(stamp);
    if (moves && rows.row_v != nullptr) {
      T v = rows.row_v[id];
      factors.BeginRow(v);
    }
    const auto moved = [factors](T w, auto... slots) { return factors.Move(w, slots...), w; };
    const int64_t width = rows.width, at = id * width;
    const T* const w = Weights(rows, at, to);
    if (!moves) return Map(width, to, moved, w);
    if (rows.v == nullptr) return Map(width, to, moved, w, rows.m + at);
    Map(width, to, moved, w, rows.m + at, rows.v + at);
  });
}

template <class T>
void Gather(const IdleRows<T>& rows, const int64_t* ids, int64_t count, void* to, int threads) {
  const int64_t width = rows.width;
  if (width == 0) return;
  const int64_t tasks = std::min(count, 1 + count * std::max<int64_t>(width, 16) / kTaskElements);
  const auto readers = MakeReaders(Workers(tasks, threads), rows, ids, count);
  ParallelFor(tasks, threads, [&](int64_t task, int worker) {
    const int64_t begin = ShareOf(count, task, tasks), end = ShareOf(count, task + 1, tasks);
    if (readers.empty()) return CopyRows(rows, ids, begin, end, to);
    Vectorised([&] {
      CurrentRows<T>& row_of = *readers[worker];
      row_of.Begin(begin, end);
      for (int64_t i = begin; i < end; ++i) {
        const T* const row = row_of(i, width);
        if (rows.dtype == kDtype<T>) {
          std::copy_n(row, width, static_cast<T*>(to) + i * width);
        } else if constexpr (std::is_same_v<T, float>) {
          StoreNearest(rows.dtype, to, i * width, width, row);
        }
      }
    });
  });
}

template <class T>
void GatherSlot(const IdleRows<T>& rows, const T* slot, const int64_t* ids, int64_t count, T* to,
                int threads) {
  const int64_t width = slot == rows.row_v ? 1 : rows.width;
  const auto read = [&](int64_t id, T* out) {
    const auto f = FromCoefficients<idle::Factors<T>>(rows.FactorsOf(rows.stamps[id]));
    const T* const own = slot + id * width;
    if (slot == rows.m && f.m_from_w != 0) {
      const auto pulled = [f](T w, T m) { return f.Move(w, m), m; };
      Map(width, out, pulled, Weights(rows, id * width, out), own);
    } else if (slot == rows.u && rows.mean != nullptr) {
      const auto faded = [f](T u, T mean) { return f.Fade(u, mean), u; };
      Map(width, out, faded, own, rows.mean + id * width);
    } else {
      const bool fades = slot == rows.u || slot == rows.mean;
      const T kept = slot == rows.m ? f.m_kept : fades ? f.u_kept : f.v_kept;
      Map(width, out, [kept](T x) { return kept * x; }, own);
    }
  };
  const auto read_all = [&](int64_t begin, int64_t end) {
    Vectorised([&] {
      for (int64_t i = begin; i < end; ++i) read(ids[i], to + i * width);
    });
  };
  Run({ByRows(count, width, read_all)}, threads);
}

#define TSO_INSTANTIATE(T)                                                       \
  template void ReadCaughtUp(const IdleRows<T>&, int64_t, T*);                   \
  template void Gather(const IdleRows<T>&, const int64_t*, int64_t, void*, int); \
  template void GatherSlot(const IdleRows<T>&, const T*, const int64_t*, int64_t, T*, int);
TSO_INSTANTIATE(float)
TSO_INSTANTIATE(double)

}  // namespace tso
