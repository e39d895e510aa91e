// The choice of instruction set, made at run time, and prefetching.
//
// Every build and instruction set gives the same bits: the flags forbid fused multiply-add, and
// sums have a fixed number of lanes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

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

// Starts to fetch a row. Beyond its first bytes the hardware follows by itself.
[[gnu::always_inline]] inline void Prefetch(const void* row, int64_t bytes) {
  constexpr uintptr_t kCacheLine = 64;
  constexpr int64_t kMostBytes = 1024;
  const auto begin = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = begin + std::min(bytes, kMostBytes);
  for (uintptr_t line = begin & ~(kCacheLine - 1); line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

}  // namespace tso
