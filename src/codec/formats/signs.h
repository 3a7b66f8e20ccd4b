#pragma once

// sign, threshold1 and threshold2: layout and scalar reference. A block stores one fp32 magnitude,
// its level, and then a code for each value. Codes fill each byte from the top bit down, and are
// padded with zeros to whole 32-bit words.
//
//     1 bit:   1 is +level, 0 is -level
//     2 bits:  11 is +level, 10 is -level, 00 and 01 are 0

#include <algorithm>
#include <cmath>

#include "codec/scalar.h"
#include "core/bytes.h"

namespace thinwire::signs {

template <int kBits>
constexpr std::size_t code_bytes(std::size_t count) {
  return round_up(count * kBits, 32) / 8;
}

template <int kBits>
constexpr unsigned code_of(float x, float threshold) {
  if constexpr (kBits == 1) return x > threshold ? 1 : 0;
  return x >= threshold ? 0b11 : x <= -threshold ? 0b10 : 0;
}

/// Writes the codes, and returns whether all values are finite.
template <int kBits>
bool pack(std::span<const float> values, float threshold, std::byte* out) {
  std::fill_n(out, code_bytes<kBits>(values.size()), std::byte{0});
  for (std::size_t i = 0; i < values.size(); ++i) {
    const unsigned code = code_of<kBits>(values[i], threshold);
    out[i * kBits / 8] |= static_cast<std::byte>(code << (8 - kBits - i * kBits % 8));
  }
  return std::all_of(values.begin(), values.end(), is_finite);
}

/// The values that a block's codes decode to. All three are NaN if the block's level is non-finite.
struct Levels {
  float plus;
  float minus;
  float zero;
};

constexpr Levels levels_of(float level) {
  return is_finite(level) ? Levels{level, 0 - level, 0} : Levels{kNaN, kNaN, kNaN};
}

/// Decodes the code in the lowest bits of `code`.
template <int kBits>
constexpr float value_of(unsigned code, Levels levels) {
  const bool nonzero = kBits == 1 || (code & 2) != 0;
  return !nonzero ? levels.zero : (code & 1) != 0 ? levels.plus : levels.minus;
}

template <int kBits>
void unpack(const std::byte* in, Levels levels, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    const auto code = static_cast<unsigned>(in[i * kBits / 8] >> (8 - kBits - i * kBits % 8));
    put(write, value_of<kBits>(code, levels), out[i]);
  }
}

/// Whether a block's level is a constant, its root mean square, or its mean magnitude.
enum class LevelSource : std::uint8_t { kFixed, kRms, kMean };

/// The level of a block of `count` values. `sum` is the sum of their magnitudes for `kMean`, and of
/// their squares for `kRms`.
THINWIRE_SHARED inline float level_for(LevelSource source, double sum, std::size_t count) {
  const double mean = sum / static_cast<double>(count);
  return static_cast<float>(source == LevelSource::kMean ? mean : std::sqrt(mean));
}

struct Kernels {
  decltype(&signs::pack<1>) pack;
  decltype(&signs::unpack<1>) unpack;
  /// Does the work of `Format::encode_fused` for one block, whose codes must fill whole words. It
  /// is null in the scalar reference.
  bool (*encode_fused)(std::span<const float> values, const Residuals& residuals, float threshold,
                       float level, std::byte* out) = nullptr;
};

}  // namespace thinwire::signs
