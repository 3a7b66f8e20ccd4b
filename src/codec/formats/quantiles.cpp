#include <numeric>
#include <vector>

#include "codec/formats/bins.h"
#include "core/bytes.h"

namespace thinwire::bins {
namespace {

constexpr std::size_t kShortestRun = 100'000;
constexpr std::uint32_t kSignBit = 0x80000000;

// Radix sort, several times quicker here than a comparison sort. It keeps its memory between runs.
class Sorter {
 public:
  /// Appends the quantiles at 0, 1/256, ..., 1, each interpolated linearly.
  void add_quantiles(std::span<const float> values, std::vector<float>& quantiles) {
    sort(values);
    const std::size_t last = values.size() - 1;
    for (std::size_t level = 0; level <= kBins; ++level) {
      const std::size_t below = level * last / kBins;
      const double low = sorted(below);
      const double high = sorted(std::min(below + 1, last));
      const double share = static_cast<double>(level * last % kBins) / kBins;
      quantiles.push_back(static_cast<float>(low + (high - low) * share));
    }
  }

 private:
  static constexpr int kDigitBits = 11;
  static constexpr int kDigits = 3;

  static std::size_t digit(std::uint32_t key, int place) {
    return (key >> (place * kDigitBits)) & ((1 << kDigitBits) - 1);
  }

  void sort(std::span<const float> values) {
    keys_.resize(values.size());
    spare_.resize(values.size());
    std::array<std::array<std::uint32_t, 1 << kDigitBits>, kDigits> counts{};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::uint32_t key = keys_[i] = ordered_bits(values[i]) ^ kSignBit;
      for (int place = 0; place < kDigits; ++place) ++counts[place][digit(key, place)];
    }
    for (int place = 0; place < kDigits; ++place) {
      auto& next = counts[place];
      std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
      for (const std::uint32_t key : keys_) spare_[next[digit(key, place)]++] = key;
      keys_.swap(spare_);
    }
  }

  float sorted(std::size_t index) const {
    return from_ordered_bits(static_cast<std::int32_t>(keys_[index] ^ kSignBit));
  }

  std::vector<std::uint32_t> keys_;
  std::vector<std::uint32_t> spare_;
};

}  // namespace

Borders quantile_borders(std::span<const float> values) {
  const std::size_t runs = std::max<std::size_t>(values.size() / kShortestRun, 1);
  const std::size_t run = ceil_div(values.size(), runs);
  Sorter sorter;
  std::vector<float> pool;
  for (std::size_t first = 0; first < values.size(); first += run) {
    sorter.add_quantiles(values.subspan(first, std::min(run, values.size() - first)), pool);
  }
  std::vector<float> quantiles;
  sorter.add_quantiles(pool, quantiles);
  Borders borders;
  std::copy(quantiles.begin() + 1, quantiles.end(), borders.begin());
  return borders;
}

}  // namespace thinwire::bins
