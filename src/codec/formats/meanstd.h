#pragma once

// meanstd16: layout and scalar reference. A block stores its mean and standard deviation in fp32,
// and then (value - mean) / deviation for each value in fp16.

#include <cmath>

#include "codec/formats/half.h"
#include "codec/tile_math.h"

namespace thinwire::meanstd {

struct Scale {
  float mean;
  float deviation;
};

/// The mean and standard deviation of a block. Both are NaN if any value is non-finite.
inline Scale scale_of(std::span<const float> values) {
  const tile_math::Spread spread = tile_math::spread_of(values);
  if (!std::isfinite(spread.squares)) return {kNaN, kNaN};
  const double deviation = std::sqrt(spread.squares / static_cast<double>(values.size()));
  // Any deviation works for a constant block, and hivemind uses 2^-23.
  return {static_cast<float>(spread.mean),
          deviation < 0x1p-120 ? 0x1p-23F : static_cast<float>(deviation)};
}

inline void normalize(std::span<const float> values, Scale scale, std::byte* out) {
  const float gain = 1 / scale.deviation;
  for (std::size_t i = 0; i < values.size(); ++i) {
    store(out + 2 * i, half::to_float16((values[i] - scale.mean) * gain));
  }
}

inline void denormalize(const std::byte* in, Scale scale, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    const float normalized = half::from_float16(load<std::uint16_t>(in + 2 * i));
    put(write, normalized * scale.deviation + scale.mean, out[i]);
  }
}

struct Kernels {
  decltype(&meanstd::normalize) normalize;
  decltype(&meanstd::denormalize) denormalize;
};

/// Encode and decode one block with the kernels for the instruction set in use. The caller stores
/// the scale, so that hivemind's layout can share this code.
Scale encode_row(std::span<const float> values, std::byte* out);
void decode_row(const std::byte* in, Scale scale, std::span<float> out, Write write);

}  // namespace thinwire::meanstd
