// The 16-bit float formats: conversion and stochastic rounding, written to vectorise.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "tf_sparse_opt/kernels/math/hashing.h"

namespace tso {

template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000;

struct BFloat16 {
  static constexpr float kPrecision = 0x1p-7f, kSmallestGap = 0;
  uint16_t bits;

  explicit operator float() const { return BitCast<float>(uint32_t{bits} << 16); }

  static BFloat16 Nearest(float value) {
    const uint32_t x = BitCast<uint32_t>(value);
    const uint32_t rounded = (x + 0x7fff + (x >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
  }
};

struct Float16 {
  static constexpr float kPrecision = 0x1p-10f, kSmallestGap = 0x1p-24f;
  static constexpr uint32_t kBiasShift = (127 - 15) << 23;
  uint16_t bits;

  explicit operator float() const {
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t subnormal = BitCast<uint32_t>(magnitude * kSmallestGap);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kBiasShift : kBiasShift);
    return BitCast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
  }

  static Float16 Nearest(float value) {
    const float magnitude = std::fabs(value);
    const uint32_t x = BitCast<uint32_t>(magnitude);
    // Floats just above one half lie kSmallestGap apart, so adding it rounds a subnormal.
    const uint32_t subnormal = BitCast<uint32_t>(magnitude + 0.5f) - BitCast<uint32_t>(0.5f);
    const uint32_t normal = std::min((x - kBiasShift + 0xfff + (x >> 13 & 1)) >> 13, 0x7c00u);
    const uint32_t result = value != value ? 0x7e00 : magnitude < 0x1p-14f ? subnormal : normal;
    return {static_cast<uint16_t>(result | (BitCast<uint32_t>(value) & kSignBit) >> 16)};
  }
};

// Returns the float32 master copy of a 16-bit weight. If the master does not round to the weight,
// then the weight was assigned from outside, and is returned instead.
template <class Half>
float WithMaster(float weight, float master) {
  return static_cast<float>(Half::Nearest(master)) == weight ? master : weight;
}

// The twin of `rounding_key` in storage/precision.py, whose `rounding_seed` gives `seed`.
inline uint32_t RoundingKey(int64_t calls, int64_t seed) { return Mix(calls + Mix(seed)); }

// Rounds to one of the two neighbours, with odds that make the mean exact. The twin of
// `round_stochastically` in storage/precision.py.
template <class Half>
Half RoundStochastically(float value, uint32_t counter) {
  const float power = BitCast<float>(BitCast<uint32_t>(value) & kExponentBits);
  const float gap = std::max(power * Half::kPrecision, Half::kSmallestGap);
  const float steps = value / gap, below = std::floor(steps);
  const float chance = static_cast<int32_t>(Mix(counter) >> 8) * 0x1p-24f;
  const float rounded = (below + (chance < steps - below ? 1.0f : 0.0f)) * gap;
  return Half::Nearest(std::fabs(rounded) < INFINITY ? rounded : value);
}

// Gives the same bits as `RoundStochastically`, from a carry out of the half that is dropped. That
// holds for zero, and for every number whose gap is a normal float and that cannot be rounded to
// infinity.
inline BFloat16 RoundByCarry(float value, uint32_t counter) {
  const uint32_t x = BitCast<uint32_t>(value), flip = ~(static_cast<int32_t>(x) >> 31);
  return {static_cast<uint16_t>((x + ((MixHighHalf(counter) ^ flip) >> 16)) >> 16)};
}
constexpr uint32_t kLeastByCarry = 8 << 23, kMostByCarry = 0x7f7f0000;

}  // namespace tso
