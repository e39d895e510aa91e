// What CUDA gives a kernel, on the host. threads.cc runs each thread of a block as a fiber.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __launch_bounds__(threads, blocks)

struct Index {
  unsigned x;
};
extern thread_local Index threadIdx, blockIdx, blockDim, gridDim;

// Waits for the lanes of the mask, and returns what the lane `distance` away has brought.
uint64_t Exchange(uint32_t mask, uint64_t value, int distance);
void __syncthreads();

inline void __syncwarp(uint32_t mask) { Exchange(mask, 0, 0); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = Exchange(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class... Pointers, size_t... kPlace>
void CallWith(void (*kernel)(Pointers...), void** buffers, std::index_sequence<kPlace...>) {
  kernel(static_cast<Pointers>(buffers[kPlace])...);
}

template <class... Pointers>
void CallWith(void (*kernel)(Pointers...), void** buffers) {
  CallWith(kernel, buffers, std::index_sequence_for<Pointers...>());
}
