#pragma once

// Floating-point helpers for the formats' scalar reference implementations.

#include <bit>
#include <cstdint>

#include "codec/format.h"

namespace thinwire {

inline constexpr std::uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr std::uint32_t kInfinityBits = 0x7f800000;

/// The only NaN that the library writes. Processors disagree on the sign of the NaNs they produce.
inline constexpr float kNaN = std::bit_cast<float>(0x7fc00000);

/// Adding this to a float rounds away the fraction, and leaves the integer in the sum's low bits.
inline constexpr float kRoundingBias = 0x1.8p23F;

/// Rounds to the nearest integer, with ties to even. Requires |x| < 2^22.
constexpr std::int32_t round_to_int(float x) {
  return std::bit_cast<std::int32_t>(x + kRoundingBias) -
         std::bit_cast<std::int32_t>(kRoundingBias);
}

/// Returns an integer that orders floats by magnitude. Infinity is above the finite values, and NaN
/// is above infinity.
constexpr std::uint32_t magnitude_bits(float x) {
  return std::bit_cast<std::uint32_t>(x) & kMagnitudeBits;
}

constexpr bool is_finite(float x) { return magnitude_bits(x) < kInfinityBits; }

/// Returns an integer that orders floats by value, with each NaN beyond the infinity of its sign.
constexpr std::int32_t ordered_bits(float x) {
  const auto bits = std::bit_cast<std::int32_t>(x);
  return bits < 0 ? bits ^ static_cast<std::int32_t>(kMagnitudeBits) : bits;
}
constexpr float from_ordered_bits(std::int32_t bits) {
  return std::bit_cast<float>(bits < 0 ? bits ^ static_cast<std::int32_t>(kMagnitudeBits) : bits);
}

/// Stores `value` in `out`, or adds it to `out`, as `write` says.
constexpr void put(Write write, float value, float& out) {
  out = write == Write::kAdd ? out + value : value;
}

}  // namespace thinwire
