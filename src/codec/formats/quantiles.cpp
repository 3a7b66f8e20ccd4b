// Computes the bin borders of quantile8.

#include <limits>
#include <numeric>
#include <vector>

#include "codec/formats/bins.h"
#include "core/bytes.h"

namespace thinwire::bins {
namespace {

constexpr std::size_t kMinChunk = 100'000;

// Sorts by the least significant digit first, which is several times faster here than a comparison
// sort. Afterwards `values` points to the sorted values, which may lie in `scratch`.
void radix_sort(std::span<float>& values, std::span<float> scratch) {
  constexpr int kDigitBits = 11;
  constexpr int kDigits = 3;
  const auto digit = [](float x, int pass) {
    const std::uint32_t key = ordered_bits(x) ^ 0x80000000;
    return (key >> (pass * kDigitBits)) & ((1 << kDigitBits) - 1);
  };
  std::array<std::array<std::uint32_t, 1 << kDigitBits>, kDigits> counts{};
  for (const float x : values) {
    for (int pass = 0; pass < kDigits; ++pass) ++counts[pass][digit(x, pass)];
  }
  scratch = scratch.first(values.size());
  for (int pass = 0; pass < kDigits; ++pass) {
    auto& next = counts[pass];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const float x : values) scratch[next[digit(x, pass)]++] = x;
    std::swap(values, scratch);
  }
}

SearchGrid grid_spanning(std::span<const float> values) {
  const auto [lowest, highest] = min_max_bits(values);
  return {from_ordered_bits(lowest), from_ordered_bits(highest)};
}

// Finds quantiles without a full sort: it counts the values in each cell of a grid, and sorts only
// the cells that hold a quantile. It reuses its buffers between calls.
class QuantileFinder {
 public:
  /// Appends the quantiles at 0, 1/256, ..., 1, each interpolated linearly.
  void append(std::span<const float> values, std::vector<float>& quantiles) {
    const std::size_t last = values.size() - 1;
    // The positions, in sorted order, of the values on either side of each quantile.
    SortedIndices indices;
    for (std::size_t level = 0; level <= kBins; ++level) {
      const std::size_t below = level * last / kBins;
      indices[level] = {below, std::min(below + 1, last)};
    }
    std::span<float> kept = keep_needed_cells(values, indices);
    scratch_.resize(values.size());
    radix_sort(kept, scratch_);
    for (std::size_t level = 0; level <= kBins; ++level) {
      const double low = kept[indices[level][0]];
      const double high = kept[indices[level][1]];
      const double fraction = static_cast<double>(level * last % kBins) / kBins;
      quantiles.push_back(static_cast<float>(low + (high - low) * fraction));
    }
  }

 private:
  using SortedIndices = std::array<std::array<std::size_t, 2>, kBins + 1>;

  // Returns the values of the cells that `indices` point into, and changes `indices` to count among
  // only those values.
  std::span<float> keep_needed_cells(std::span<const float> values, SortedIndices& indices) {
    const SearchGrid grid = grid_spanning(values);
    cells_.resize(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) cells_[i] = grid.cell_of(values[i]);
    std::array<std::uint32_t, SearchGrid::kCount> counts{};
    for (const std::uint16_t cell : cells_) ++counts[cell];

    std::array<bool, SearchGrid::kCount> needed{};
    std::size_t cell = 0;
    std::size_t cell_start = 0;
    std::size_t dropped = 0;
    for (auto& pair : indices) {
      for (needed[cell] |= pair[0] < cell_start + counts[cell];
           pair[1] >= cell_start + counts[cell];) {
        cell_start += counts[cell];
        dropped += needed[cell] ? 0 : counts[cell];
        ++cell;
        needed[cell] = pair[0] < cell_start + counts[cell];
      }
      pair = {pair[0] - dropped, pair[1] - dropped};
    }

    kept_.resize(values.size());
    std::size_t count = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      kept_[count] = values[i];
      count += needed[cells_[i]];
    }
    return {kept_.data(), count};
  }

  std::vector<std::uint16_t> cells_;
  std::vector<float> kept_;
  std::vector<float> scratch_;
};

}  // namespace

Borders::Borders(std::span<const float, kBins - 1> ascending)
    : ends(), grid(ascending.front(), ascending.back()), ends_before() {
  ends.fill(std::numeric_limits<float>::infinity());
  std::copy(ascending.begin(), ascending.end(), ends.begin());
  for (const float end : ascending)
    max_per_cell = std::max<unsigned>(max_per_cell, ++ends_before[grid.cell_of(end)]);
  std::exclusive_scan(ends_before.begin(), ends_before.end(), ends_before.begin(), 0);
}

Borders quantile_borders(std::span<const float> values) {
  const std::size_t chunks = std::max<std::size_t>(values.size() / kMinChunk, 1);
  const std::size_t chunk = ceil_div(values.size(), chunks);
  QuantileFinder finder;
  std::vector<float> chunk_quantiles;
  for (std::size_t first = 0; first < values.size(); first += chunk) {
    finder.append(values.subspan(first, std::min(chunk, values.size() - first)), chunk_quantiles);
  }
  std::vector<float> quantiles;
  finder.append(chunk_quantiles, quantiles);
  return Borders(std::span(quantiles).subspan<1, kBins - 1>());
}

}  // namespace thinwire::bins
