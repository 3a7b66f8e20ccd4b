#pragma once

// uniform8 and quantile8: scalar reference. They sort a block's values into 256 bins, of equal
// width or of equal count. A block is the fp32 mean of each bin, and then each value's bin as a
// byte.

#include <algorithm>
#include <array>

#include "codec/scalar.h"

namespace thinwire::bins {

inline constexpr std::size_t kBins = 256;
using Codebook = std::array<float, kBins>;
/// Ascending. Bin k ends at border k, and the last border is never read.
using Borders = std::array<float, kBins>;

/// `gain` is bins per unit, and `mean` lies in the middle of bin 128.
inline void by_width(std::span<const float> values, float mean, float gain, std::byte* codes) {
  for (const float x : values) {
    const int place = round_to_int(std::clamp((x - mean) * gain, -128.0F, 127.0F));
    *codes++ = static_cast<std::byte>(place + 128);
  }
}

inline void by_borders(std::span<const float> values, const Borders& borders, std::byte* codes) {
  for (const float x : values) {
    const auto below = std::lower_bound(borders.begin(), borders.end() - 1, x) - borders.begin();
    *codes++ = static_cast<std::byte>(below);
  }
}

inline void look_up(const std::byte* codes, const Codebook& codebook, float scale,
                    std::span<float> out, Write write) {
  for (float& y : out) put(write, codebook[static_cast<std::size_t>(*codes++)] * scale, y);
}

struct Kernels {
  decltype(&bins::by_width) by_width;
  decltype(&bins::by_borders) by_borders;
  decltype(&bins::look_up) look_up;
};
const Kernels& best();

/// hivemind's estimate of the borders of equally full bins, for finite values: the quantiles of the
/// pooled quantiles of runs of about 100,000.
Borders quantile_borders(std::span<const float> values);

/// One block, of any length but 0.
Codebook encode_uniform(std::span<const float> values, std::byte* codes);
Codebook encode_quantile(std::span<const float> values, std::byte* codes);

}  // namespace thinwire::bins
