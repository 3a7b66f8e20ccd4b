#include <limits>
#include <numeric>
#include <vector>

#include "codec/formats/bins.h"
#include "core/bytes.h"

namespace thinwire::bins {
namespace {

constexpr std::size_t kShortestRun = 100'000;

// Least significant digit first. Several times quicker here than a comparison sort.
void radix_sort(std::span<float>& values, std::span<float> spare) {
  constexpr int kDigitBits = 11;
  constexpr int kDigits = 3;
  const auto digit = [](float x, int place) {
    const std::uint32_t key = ordered_bits(x) ^ 0x80000000;
    return (key >> (place * kDigitBits)) & ((1 << kDigitBits) - 1);
  };
  std::array<std::array<std::uint32_t, 1 << kDigitBits>, kDigits> counts{};
  for (const float x : values) {
    for (int place = 0; place < kDigits; ++place) ++counts[place][digit(x, place)];
  }
  spare = spare.first(values.size());
  for (int place = 0; place < kDigits; ++place) {
    auto& next = counts[place];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const float x : values) spare[next[digit(x, place)]++] = x;
    std::swap(values, spare);
  }
}

Cells cells_spanning(std::span<const float> values) {
  std::int32_t least = ordered_bits(values[0]);
  std::int32_t most = least;
  for (const float x : values) {
    least = std::min(least, ordered_bits(x));
    most = std::max(most, ordered_bits(x));
  }
  return {from_ordered_bits(least), from_ordered_bits(most)};
}

// Counts the values in each cell, and then sorts only the cells that hold a quantile. It keeps its
// memory between runs.
class QuantileFinder {
 public:
  /// Appends the quantiles at 0, 1/256, ..., 1, each interpolated linearly.
  void append(std::span<const float> values, std::vector<float>& quantiles) {
    const std::size_t last = values.size() - 1;
    Ranks ranks;  // Of the values on either side of each quantile.
    for (std::size_t level = 0; level <= kBins; ++level) {
      const std::size_t below = level * last / kBins;
      ranks[level] = {below, std::min(below + 1, last)};
    }
    std::span<float> kept = narrow_down(values, ranks);
    spare_.resize(values.size());
    radix_sort(kept, spare_);
    for (std::size_t level = 0; level <= kBins; ++level) {
      const double low = kept[ranks[level][0]];
      const double high = kept[ranks[level][1]];
      const double share = static_cast<double>(level * last % kBins) / kBins;
      quantiles.push_back(static_cast<float>(low + (high - low) * share));
    }
  }

 private:
  using Ranks = std::array<std::array<std::size_t, 2>, kBins + 1>;

  // Returns the values that matter, and makes `ranks` count among those.
  std::span<float> narrow_down(std::span<const float> values, Ranks& ranks) {
    const Cells cells = cells_spanning(values);
    cell_of_.resize(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) cell_of_[i] = cells.of(values[i]);
    std::array<std::uint32_t, Cells::kCount> counts{};
    for (const std::uint16_t cell : cell_of_) ++counts[cell];

    std::array<bool, Cells::kCount> wanted{};
    std::size_t cell = 0;
    std::size_t passed = 0;
    std::size_t dropped = 0;
    for (auto& pair : ranks) {
      for (wanted[cell] |= pair[0] < passed + counts[cell]; pair[1] >= passed + counts[cell];) {
        passed += counts[cell];
        dropped += wanted[cell] ? 0 : counts[cell];
        ++cell;
        wanted[cell] = pair[0] < passed + counts[cell];
      }
      pair = {pair[0] - dropped, pair[1] - dropped};
    }

    kept_.resize(values.size());
    std::size_t count = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      kept_[count] = values[i];
      count += wanted[cell_of_[i]];
    }
    return {kept_.data(), count};
  }

  std::vector<std::uint16_t> cell_of_;
  std::vector<float> kept_;
  std::vector<float> spare_;
};

}  // namespace

Borders::Borders(std::span<const float, kBins - 1> ascending)
    : ends(), cells(ascending.front(), ascending.back()), before() {
  ends.fill(std::numeric_limits<float>::infinity());
  std::copy(ascending.begin(), ascending.end(), ends.begin());
  for (const float end : ascending) crowd = std::max<unsigned>(crowd, ++before[cells.of(end)]);
  std::exclusive_scan(before.begin(), before.end(), before.begin(), 0);
}

Borders quantile_borders(std::span<const float> values) {
  const std::size_t runs = std::max<std::size_t>(values.size() / kShortestRun, 1);
  const std::size_t run = ceil_div(values.size(), runs);
  QuantileFinder finder;
  std::vector<float> pool;
  for (std::size_t first = 0; first < values.size(); first += run) {
    finder.append(values.subspan(first, std::min(run, values.size() - first)), pool);
  }
  std::vector<float> quantiles;
  finder.append(pool, quantiles);
  return Borders(std::span(quantiles).subspan<1, kBins - 1>());
}

}  // namespace thinwire::bins
