// The choice of instruction set, made at run time, a vectorised sum, and prefetching.
//
// Every build and instruction set gives the same bits: the flags forbid fused multiply-add, and
// sums have a fixed number of lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace tso {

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

// Finite whenever all elements are finite floats: an overflow is redone in double.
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
  constexpr uintptr_t kCacheLine = 64;
  constexpr int64_t kMostBytes = 1024;
  const auto begin = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = begin + std::min(bytes, kMostBytes);
  for (uintptr_t line = begin & ~(kCacheLine - 1); line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
    asm volatile("");  // Or GCC drops calls to functions that do nothing but prefetch.
  }
}

}  // namespace tso
