// Mixing the bits of integers. The twin of core/hashing.py.
#pragma once

#include <cstdint>

namespace tso {

// `Mix` without its last step. The high 16 bits of the two results are equal.
inline uint32_t MixHighHalf(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  return (x ^ x >> 13) * 0xc2b2ae35;
}

inline uint32_t Mix(uint32_t x) {
  x = MixHighHalf(x);
  return x ^ x >> 16;
}

inline uint64_t Mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace tso
