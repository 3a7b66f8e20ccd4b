#pragma once

// blockwise8: layout and scalar reference. A block stores its largest magnitude in fp32 as its
// scale, and then one byte for each value. The byte indexes the entry of a fixed codebook that,
// times the scale, is nearest to the value.
//
// The codebook is that of dynamic quantization (Dettmers et al., 2022): 0, 1, and with either sign,
// 2^d evenly spaced entries in each decade d from 0 to 6. The even spacing lets the encoder compute
// the nearest entry without a search.

#include "codec/formats/bins.h"

namespace thinwire::blockwise {

inline constexpr std::size_t kBlock = 4096;
inline constexpr int kZeroCode = 127;

/// The upper end of a decade: 1e-6 for decade 0, up to 1 for decade 6.
constexpr double decade_end(int decade) { return decade == 6 ? 1 : decade_end(decade + 1) / 10; }

/// The codebook's magnitudes in ascending order, from ordinal 0 (zero) to 128 (one).
constexpr double magnitude_at(int ordinal) {
  if (ordinal == 0 || ordinal == 128) return ordinal == 0 ? 0 : 1;
  const int decade = std::bit_width(static_cast<unsigned>(ordinal)) - 1;
  return decade_end(decade) * (0.1 + 0.9 * (ordinal - (1 << decade) + 0.5) / (1 << decade));
}

inline constexpr bins::Codebook kCodebook = [] {
  bins::Codebook codebook{};
  for (int ordinal = -kZeroCode; ordinal <= 128; ++ordinal) {
    codebook[kZeroCode + ordinal] =
        static_cast<float>(ordinal < 0 ? -magnitude_at(-ordinal) : magnitude_at(ordinal));
  }
  return codebook;
}();

/// Eight ranges of magnitudes: zero, and the seven decades. Above a range's `start`, a magnitude m
/// has the ordinal nearest to `m * gain + offset`, up to `last`. Above `start[8]`, the nearest
/// entry is 1.
struct Ranges {
  float start[9];
  float gain[8];
  float offset[8];
  float last[8];
};

inline constexpr Ranges kRanges = [] {
  Ranges ranges{};
  for (int range = 1; range <= 8; ++range) {
    const int first = 1 << (range - 1);
    ranges.start[range] = static_cast<float>((magnitude_at(first - 1) + magnitude_at(first)) / 2);
    if (range == 8) break;
    const double gain = first / (0.9 * decade_end(range - 1));
    ranges.gain[range] = static_cast<float>(gain);
    ranges.offset[range] = static_cast<float>(first - magnitude_at(first) * gain);
    ranges.last[range] = static_cast<float>(2 * first - 1);
  }
  return ranges;
}();

/// A block's scale, given the largest of its `magnitude_bits`. If the scale is NaN or 0, all codes
/// are `kZeroCode`.
constexpr float scale_for(std::uint32_t peak) {
  if (peak >= kInfinityBits) return kNaN;
  return peak < magnitude_bits(0x1p-120F) ? 0 : std::bit_cast<float>(peak);
}

/// The code of the entry nearest to `x`, which is from -1 to 1.
constexpr std::byte code_of(float x) {
  const auto magnitude = std::bit_cast<float>(magnitude_bits(x));
  int range = 0;
  while (range < 7 && magnitude > kRanges.start[range + 1]) ++range;
  const float position = magnitude * kRanges.gain[range] + kRanges.offset[range];
  const int ordinal =
      round_to_int(std::min(position, kRanges.last[range])) + (magnitude > kRanges.start[8]);
  return static_cast<std::byte>(
      std::max(kZeroCode + (x < 0 ? -ordinal : ordinal), 0));  // The codebook has no -1.
}

/// Writes the codes of one block, and returns the block's scale.
inline float encode(std::span<const float> values, std::byte* codes) {
  const float scale = scale_for(max_magnitude_bits(values));
  for (const float x : values) *codes++ = code_of(scale > 0 ? x * (1 / scale) : 0);
  return scale;
}

struct Kernels {
  decltype(&blockwise::encode) encode;
};
/// The kernels for the instruction set in use.
const Kernels& best();

}  // namespace thinwire::blockwise
