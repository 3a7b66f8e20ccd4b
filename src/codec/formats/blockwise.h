#pragma once

// blockwise8: scalar reference. A block is its largest magnitude in fp32, and then for each value
// the byte that picks the nearest entry of a fixed codebook, times that magnitude.
//
// The codebook is the dynamic one of Dettmers et al. (2022): 0, 1, and with either sign, 2^d evenly
// spaced entries in each decade d from 0 to 6. So the nearest one can be had without a search.

#include "codec/formats/bins.h"

namespace thinwire::blockwise {

inline constexpr std::size_t kBlock = 4096;
inline constexpr int kZeroCode = 127;

/// The decade ends at this.
constexpr double decade_top(int decade) { return decade == 6 ? 1 : decade_top(decade + 1) / 10; }

/// The magnitudes, ascending, from rank 0 to 128.
constexpr double entry(int rank) {
  if (rank == 0 || rank == 128) return rank == 0 ? 0 : 1;
  const int decade = std::bit_width(static_cast<unsigned>(rank)) - 1;
  return decade_top(decade) * (0.1 + 0.9 * (rank - (1 << decade) + 0.5) / (1 << decade));
}

inline constexpr bins::Codebook kCodebook = [] {
  bins::Codebook codebook{};
  for (int rank = -kZeroCode; rank <= 128; ++rank) {
    codebook[kZeroCode + rank] = static_cast<float>(rank < 0 ? -entry(-rank) : entry(rank));
  }
  return codebook;
}();

/// Zero, and the seven decades. Above `start`, a magnitude m has the rank nearest to
/// `m * gain + offset`, up to `last`. `start[8]` is where 1 takes over.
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
    ranges.start[range] = static_cast<float>((entry(first - 1) + entry(first)) / 2);
    if (range == 8) break;
    const double gain = first / (0.9 * decade_top(range - 1));
    ranges.gain[range] = static_cast<float>(gain);
    ranges.offset[range] = static_cast<float>(first - entry(first) * gain);
    ranges.last[range] = static_cast<float>(2 * first - 1);
  }
  return ranges;
}();

/// What a block stores, given the largest of its `magnitude_bits`. With NaN or 0, all codes are
/// 0's.
constexpr float scale_for(std::uint32_t peak) {
  if (peak >= kInfinityBits) return kNaN;
  return peak < magnitude_bits(0x1p-120F) ? 0 : std::bit_cast<float>(peak);
}

/// `x` is from -1 to 1.
constexpr std::byte code_of(float x) {
  const auto size = std::bit_cast<float>(magnitude_bits(x));
  int range = 0;
  while (range < 7 && size > kRanges.start[range + 1]) ++range;
  const float place = size * kRanges.gain[range] + kRanges.offset[range];
  const int rank = round_to_int(std::min(place, kRanges.last[range])) + (size > kRanges.start[8]);
  return static_cast<std::byte>(
      std::max(kZeroCode + (x < 0 ? -rank : rank), 0));  // There is no -1.
}

/// Returns the block's scale.
inline float encode(std::span<const float> values, std::byte* codes) {
  std::uint32_t peak = 0;
  for (const float x : values) peak = std::max(peak, magnitude_bits(x));
  const float scale = scale_for(peak);
  for (const float x : values) *codes++ = code_of(scale > 0 ? x * (1 / scale) : 0);
  return scale;
}

struct Kernels {
  decltype(&blockwise::encode) encode;
};
const Kernels& best();

}  // namespace thinwire::blockwise
