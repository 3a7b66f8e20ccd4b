#pragma once

// uniform8 and quantile8: layout and scalar reference. Both put a block's values into 256 bins, of
// equal width or of equal count. A block stores a codebook with the fp32 mean of each bin, and then
// each value's bin as a byte.

#include <algorithm>
#include <array>

#include "codec/scalar.h"

namespace thinwire::bins {

inline constexpr std::size_t kBins = 256;
using Codebook = std::array<float, kBins>;

/// Divides a range into equal cells, to speed up a search. A larger value never lies in an earlier
/// cell, so starting from a value's cell changes no result.
struct SearchGrid {
  static constexpr std::size_t kCount = 8192;

  SearchGrid(float low, float high)
      : low(low), gain(static_cast<float>(kCount / std::max(double{high} - low, 0x1p-110))) {}
  std::size_t cell_of(float x) const {
    return static_cast<int>(std::clamp((x - low) * gain, 0.0F, kCount - 1.0F));
  }

  float low;
  float gain;  ///< Cells per unit.
};

/// The upper end of every bin but the last, with an index for searching them.
struct Borders {
  explicit Borders(std::span<const float, kBins - 1> ascending);

  std::array<float, 2 * kBins> ends;  ///< Ascending, and padded with infinities.
  SearchGrid grid;
  /// For each cell, the number of ends in earlier cells.
  std::array<std::uint8_t, SearchGrid::kCount> ends_before;
  unsigned max_per_cell = 0;  ///< The largest number of ends in one cell.
};

/// Writes each value's bin, for bins of equal width. `gain` is bins per unit, and `mean` lies in
/// the middle of bin 128.
inline void bin_by_width(std::span<const float> values, float mean, float gain, std::byte* codes) {
  for (const float x : values) {
    const int bin = round_to_int(std::clamp((x - mean) * gain, -128.0F, 127.0F));
    *codes++ = static_cast<std::byte>(bin + 128);
  }
}

/// Writes each value's bin: the first one whose end is not below the value.
inline void bin_by_borders(std::span<const float> values, const Borders& borders,
                           std::byte* codes) {
  for (const float x : values) {
    const auto end = std::lower_bound(borders.ends.begin(), borders.ends.end(), x);
    *codes++ = static_cast<std::byte>(end - borders.ends.begin());
  }
}

/// Decodes each code as its codebook entry times `scale`.
inline void look_up(const std::byte* codes, const Codebook& codebook, float scale,
                    std::span<float> out, Write write) {
  for (float& y : out) put(write, codebook[static_cast<std::size_t>(*codes++)] * scale, y);
}

struct Kernels {
  decltype(&bins::bin_by_width) bin_by_width;
  decltype(&bins::bin_by_borders) bin_by_borders;
  decltype(&bins::look_up) look_up;
};
/// The kernels for the instruction set in use.
const Kernels& best();

/// Estimates the borders of equally full bins as hivemind does: it takes the quantiles of each
/// chunk of about 100,000 values, and then the quantiles of all those. The values must be finite.
Borders quantile_borders(std::span<const float> values);

/// Each writes the codes of one non-empty block, and returns the block's codebook.
Codebook encode_uniform(std::span<const float> values, std::byte* codes);
Codebook encode_quantile(std::span<const float> values, std::byte* codes);

}  // namespace thinwire::bins
