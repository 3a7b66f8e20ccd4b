#pragma once

// meanstd16: scalar reference. A block is its fp32 mean and deviation, and then each value's
// distance from the mean, in deviations, as fp16.

#include <cmath>

#include "codec/formats/half.h"
#include "codec/tile_math.h"

namespace thinwire::meanstd {

struct Scale {
  float mean;
  float deviation;
};

inline Scale scale_of(std::span<const float> values) {
  const tile_math::Spread spread = tile_math::spread_of(values);
  if (!std::isfinite(spread.squares)) return {kNaN, kNaN};
  const double deviation = std::sqrt(spread.squares / static_cast<double>(values.size()));
  // Any deviation suits a constant block, and this is the one that hivemind gives it.
  return {static_cast<float>(spread.mean),
          deviation < 0x1p-120 ? 0x1p-23F : static_cast<float>(deviation)};
}

inline void normalize(std::span<const float> values, Scale scale, std::byte* out) {
  const float gain = 1 / scale.deviation;
  for (std::size_t i = 0; i < values.size(); ++i) {
    store(out + 2 * i, half::to_float16((values[i] - scale.mean) * gain));
  }
}

inline void restore(const std::byte* in, Scale scale, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    const float distance = half::from_float16(load<std::uint16_t>(in + 2 * i));
    put(write, distance * scale.deviation + scale.mean, out[i]);
  }
}

struct Kernels {
  decltype(&meanstd::normalize) normalize;
  decltype(&meanstd::restore) restore;
};

/// These two use the best kernels, and leave it to the caller where the scale is kept.
Scale encode_row(std::span<const float> values, std::byte* out);
void decode_row(const std::byte* in, Scale scale, std::span<float> out, Write write);

}  // namespace thinwire::meanstd
