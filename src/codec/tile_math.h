#pragma once

// Passes over a tile. Each is one IEEE operation per value, or a sum in a fixed order, so the
// vector width cannot change a result.

#include <cstddef>
#include <cstdint>
#include <span>

namespace thinwire::tile_math {

/// As `memcpy`, which at this size uses a string instruction that on some processors is several
/// times slower when both ends lie at nearly the same place in their pages.
void copy(std::byte* to, const std::byte* from, std::size_t size);
/// `sum[i] += addend[i]`, for floats of any alignment.
void add(std::span<float> sum, const std::byte* addend);
/// `out[i] = x[i] + y[i] * gain`, rounded twice. `out` may be `x` or `y`.
void add_scaled(std::span<float> out, const float* x, const float* y, float gain);
void scale(std::span<float> values, float gain);
/// `out[i] = x[i] - y[i]`, past the cache if told to `stream`. Returns whether all are finite.
bool subtract(std::span<float> out, const float* x, const float* y, bool stream);
/// Divides, and replaces every NaN by the library's own.
void finish_sum(std::span<float> sum, int divisor);
bool all_finite(std::span<const float> values);

// Sums are in fp64, where no float can overflow or vanish. Value i joins partial sum i mod 16, and
// those are added as a balanced tree.
double sum_of_magnitudes(std::span<const float> values);
double sum_of_squares(std::span<const float> values);

struct Spread {
  double mean;
  double squares;  ///< The sum of squared distances from the mean. Finite if all values are.
};
/// Of at least one value.
Spread spread_of(std::span<const float> values);

inline constexpr std::uint32_t kChecksumStride = 0x9e3779b1;
/// Of the word that holds the byte `offset` into a payload.
constexpr std::uint32_t checksum_weight(std::size_t offset) {
  return (offset / 4 * 2 + 1) * kChecksumStride;
}

/// What `bytes`, which lie `offset` into a payload, add to its checksum. That is the sum, modulo
/// 2^64, of each 32-bit word times an odd 32-bit weight, so any pieces may come in any order.
std::uint64_t checksum(std::span<const std::byte> bytes, std::size_t offset);

}  // namespace thinwire::tile_math
