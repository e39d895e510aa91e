// The choice of instruction set, made at run time, vectorised loops, and prefetching.
//
// Every build and instruction set gives the same bits: the flags forbid fused multiply-add, and
// sums have a fixed number of lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace tso {

constexpr int kCacheLine = 64;

template <class Body>
[[gnu::flatten, gnu::noinline]] auto RunBaseline(const Body& body) {
  return body();
}

#ifdef __x86_64__
inline const bool use_avx2 = [] {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && std::getenv("TF_SPARSE_OPT_NO_AVX2") == nullptr;
}();

template <class Body>
[[gnu::flatten, gnu::noinline, gnu::target("avx2")]] auto RunAvx2(const Body& body) {
  return body();
}
#endif

// Runs `body`, compiled with all that it calls for the best instruction set of this machine.
template <class Body>
auto Vectorised(const Body& body) {
#ifdef __x86_64__
  if (use_avx2) return RunAvx2(body);
#endif
  return RunBaseline(body);
}

// Calls `body` with the width as a constant if it is a usual one, at which a row of sums stays in
// registers. Returns whether it did.
template <class T, class Body>
bool AtUsualWidth(int64_t width, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (width == 64) return body(std::integral_constant<int64_t, 64>()), true;
    if (width == 32) return body(std::integral_constant<int64_t, 32>()), true;
    if (width == 16) return body(std::integral_constant<int64_t, 16>()), true;
  }
  return false;
}

// One element from each half of a cache line's worth of an array.
template <class T>
struct TwoElements {
  static constexpr int kApart = kCacheLine / 2 / sizeof(T);
  T* const at;
  std::remove_const_t<T> low = at[0], high = at[kApart];

  void Store() const {
    if constexpr (!std::is_const_v<T>) at[0] = low, at[kApart] = high;
  }
};

template <class Visit, class... T>
void VisitBoth(const Visit& visit, T*... at) {
  [&](auto... elements) {
    visit(elements.low...);
    visit(elements.high...);
    (elements.Store(), ...);
  }(TwoElements<T>{at}...);
}

// Calls `visit(arrays[i]...)` for each i. The arrays must not overlap.
//
// It reads a whole cache line of each array before it writes any. Arrays that lie a large power of
// two apart, as a table and its slots often do, push each other out of the first-level cache of AMD
// processors, and going back and forth between them takes up to three times as long.
template <class T, class Visit, class... Arrays>
void ForEachElement(int64_t size, const Visit visit, Arrays*... arrays) {
  constexpr int kHalf = TwoElements<T>::kApart;
  for (; size >= 2 * kHalf; size -= 2 * kHalf, ((arrays += 2 * kHalf), ...)) {
#pragma omp simd
    for (int i = 0; i < kHalf; ++i) VisitBoth(visit, arrays + i...);
  }
#pragma omp simd
  for (int i = 0; i < size; ++i) visit(arrays[i]...);
}

// The sum of squares. It is finite whenever all elements are finite floats, because a sum that
// overflows is redone in double.
template <class T>
double SumOfSquares(const T* x, int size) {
  typedef T Lanes __attribute__((vector_size(8 * sizeof(T))));
  Lanes sums{}, lanes;
  int i = 0;
  for (; i + 8 <= size; i += 8) {
    std::memcpy(&lanes, x + i, sizeof lanes);
    sums += lanes * lanes;
  }
  T total =
      ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
  for (; i < size; ++i) total += x[i] * x[i];
  if (total < INFINITY) return total;
  double wide = 0;
  for (i = 0; i < size; ++i) wide += double{x[i]} * x[i];
  return wide;
}

// Starts to fetch a row. Beyond its first bytes the hardware follows by itself.
[[gnu::always_inline]] inline void Prefetch(const void* row, int64_t bytes) {
  constexpr int64_t kMostBytes = 1024;
  const auto begin = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = begin + std::min(bytes, kMostBytes);
  for (uintptr_t line = begin / kCacheLine * kCacheLine; line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
    asm volatile("");  // Or GCC drops calls to functions that do nothing but prefetch.
  }
}

}  // namespace tso
