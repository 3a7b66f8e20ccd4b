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

/// Equal cells over a range. A larger value never lies in an earlier cell, so a look at the cell
/// narrows a search down, and changes no result.
struct Cells {
  static constexpr std::size_t kCount = 8192;

  Cells(float low, float high)
      : low(low), gain(static_cast<float>(kCount / std::max(double{high} - low, 0x1p-110))) {}
  std::size_t of(float x) const {
    return static_cast<int>(std::clamp((x - low) * gain, 0.0F, kCount - 1.0F));
  }

  float low;
  float gain;
};

/// Where each bin but the last one ends.
struct Borders {
  explicit Borders(std::span<const float, kBins - 1> ascending);

  std::array<float, 2 * kBins> ends;  ///< Followed by infinities.
  Cells cells;
  std::array<std::uint8_t, Cells::kCount> before;  ///< The count of ends in earlier cells.
  unsigned crowd = 0;                              ///< The most ends that share a cell.
};

/// `gain` is bins per unit, and `mean` lies in the middle of bin 128.
inline void by_width(std::span<const float> values, float mean, float gain, std::byte* codes) {
  for (const float x : values) {
    const int place = round_to_int(std::clamp((x - mean) * gain, -128.0F, 127.0F));
    *codes++ = static_cast<std::byte>(place + 128);
  }
}

inline void by_borders(std::span<const float> values, const Borders& borders, std::byte* codes) {
  for (const float x : values) {
    const auto end = std::lower_bound(borders.ends.begin(), borders.ends.end(), x);
    *codes++ = static_cast<std::byte>(end - borders.ends.begin());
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
