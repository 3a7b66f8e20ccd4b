#pragma once

// fp16 and bf16: layout and scalar reference. Each value is one little-endian 16-bit word, rounded
// to nearest with ties to even. A NaN becomes a quiet NaN, and keeps the top bits of its payload.

#include <algorithm>

#include "codec/scalar.h"
#include "core/bytes.h"

namespace thinwire::half {

/// `kClampedFloat16` turns a finite value beyond fp16's range into the largest fp16, not infinity.
enum class Kind : std::uint8_t { kFloat16, kClampedFloat16, kBFloat16 };

inline constexpr float kLargestFloat16 = 65504;

constexpr std::uint16_t to_float16(float x) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(x) >> 16) & 0x8000;
  const std::uint32_t bits = magnitude_bits(x);
  if (bits > kInfinityBits) return sign | 0x7e00 | ((bits >> 13) & 0x3ff);
  if (bits >= magnitude_bits(65520.0F)) return sign | 0x7c00;
  if (bits < magnitude_bits(0x1p-14F)) {
    return sign | round_to_int(std::bit_cast<float>(bits) * 0x1p24F);
  }
  const std::uint32_t rebiased = bits - ((127 - 15) << 23);
  return sign | ((rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13);
}

constexpr float from_float16(std::uint16_t word) {
  const std::uint32_t sign = (word & 0x8000U) << 16;
  const std::uint32_t magnitude = word & 0x7fffU;
  std::uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude < 0x400) bits = magnitude_bits(static_cast<float>(magnitude) * 0x1p-24F);
  if (magnitude == 0x7c00) bits = kInfinityBits;
  if (magnitude > 0x7c00) bits = magnitude_bits(kNaN) | (magnitude << 13);
  return std::bit_cast<float>(sign | bits);
}

constexpr std::uint16_t to_bfloat16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  if (magnitude_bits(x) > kInfinityBits) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float from_bfloat16(std::uint16_t word) {
  return std::bit_cast<float>(std::uint32_t{word} << 16);
}

constexpr std::uint16_t encode_value(Kind kind, float x) {
  if (kind == Kind::kBFloat16) return to_bfloat16(x);
  const bool too_large = is_finite(x) && magnitude_bits(x) > magnitude_bits(kLargestFloat16);
  if (kind == Kind::kClampedFloat16 && too_large) x = x < 0 ? -kLargestFloat16 : kLargestFloat16;
  return to_float16(x);
}

constexpr float decode_value(Kind kind, std::uint16_t word) {
  return kind == Kind::kBFloat16 ? from_bfloat16(word) : from_float16(word);
}

template <Kind kKind>
void encode(std::span<const float> values, std::byte* out) {
  for (std::size_t i = 0; i < values.size(); ++i)
    store(out + 2 * i, encode_value(kKind, values[i]));
}

template <Kind kKind>
void decode(const std::byte* in, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    put(write, decode_value(kKind, load<std::uint16_t>(in + 2 * i)), out[i]);
  }
}

struct Kernels {
  void (*encode)(std::span<const float> values, std::byte* out);
  void (*decode)(const std::byte* in, std::span<float> out, Write write);
};

}  // namespace thinwire::half
