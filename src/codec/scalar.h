#pragma once

// What the scalar references share.

#include <bit>
#include <cstdint>

#include "codec/format.h"

namespace thinwire {

inline constexpr std::uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr std::uint32_t kInfinityBits = 0x7f800000;

/// Processors disagree on the sign of a NaN that they make, so the library writes this one.
inline constexpr float kNaN = std::bit_cast<float>(0x7fc00000);

/// Adding this leaves a float no room for a fraction, and its low bits are then the integer.
inline constexpr float kRoundingBias = 0x1.8p23F;

/// To nearest, ties to even, for |x| < 2^22.
constexpr std::int32_t round_to_int(float x) {
  return std::bit_cast<std::int32_t>(x + kRoundingBias) -
         std::bit_cast<std::int32_t>(kRoundingBias);
}

/// Orders floats by magnitude, with infinity above the finite ones and NaN above that.
constexpr std::uint32_t magnitude_bits(float x) {
  return std::bit_cast<std::uint32_t>(x) & kMagnitudeBits;
}

constexpr bool is_finite(float x) { return magnitude_bits(x) < kInfinityBits; }

/// Orders floats by value, with each NaN beyond the infinity of its sign.
constexpr std::int32_t ordered_bits(float x) {
  const auto bits = std::bit_cast<std::int32_t>(x);
  return bits < 0 ? bits ^ static_cast<std::int32_t>(kMagnitudeBits) : bits;
}
constexpr float from_ordered_bits(std::int32_t bits) {
  return std::bit_cast<float>(bits < 0 ? bits ^ static_cast<std::int32_t>(kMagnitudeBits) : bits);
}

constexpr void put(Write write, float value, float& out) {
  out = write == Write::kAdd ? out + value : value;
}

}  // namespace thinwire
