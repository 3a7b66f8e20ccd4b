#pragma once

// Floating-point helpers for the formats' scalar reference implementations.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "codec/format.h"

namespace thinwire {

inline constexpr std::uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr std::uint32_t kInfinityBits = 0x7f800000;

/// The only NaN that the library writes. Processors disagree on the sign of the NaNs they produce.
inline constexpr float kNaN = std::bit_cast<float>(0x7fc00000);

/// Replaces any NaN by `kNaN`. The plus makes a copy, as CUDA code cannot refer to a host constant.
constexpr float canonical_nan(float x) {
  return x != x ? +kNaN : x;  // NOLINT(misc-redundant-expression)
}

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

constexpr std::uint32_t max_magnitude_bits(std::span<const float> values) {
  std::uint32_t peak = 0;
  for (const float x : values) peak = std::max(peak, magnitude_bits(x));
  return peak;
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

/// Returns the least and the greatest `ordered_bits` of `values`, which must not be empty.
constexpr std::pair<std::int32_t, std::int32_t> min_max_bits(std::span<const float> values) {
  std::int32_t min_bits = ordered_bits(values[0]);
  std::int32_t max_bits = min_bits;
  for (const float x : values) {
    min_bits = std::min(min_bits, ordered_bits(x));
    max_bits = std::max(max_bits, ordered_bits(x));
  }
  return {min_bits, max_bits};
}

/// Adds the upper half of `sums` to the lower half until one sum is left. It is always inlined, so
/// that a SIMD kernel compiles it for its own instruction set.
template <class T, std::size_t kCount>
[[gnu::always_inline]] constexpr T tree_sum(T (&sums)[kCount]) {
  for (std::size_t half = kCount / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

/// Stores `value` in `out`, or adds it to `out`, as `write` says.
constexpr void put(Write write, float value, float& out) {
  out = write == Write::kAdd ? out + value : value;
}

}  // namespace thinwire
