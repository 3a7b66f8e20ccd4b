#pragma once

// topk: the layout, shared by the CPU and the CUDA kernels. A block keeps k of its n values. Their
// positions form an Elias-Fano list, which splits each position into a high and a low part, and
// takes about log2(n / k) + 2 bits for each. The block is a string of bits, lowest first, padded to
// a multiple of 32. Its sections are:
//
//     1. The high parts. Position j sets bit number (its high part + j).
//     2. The low parts.
//     3. Only for values of 8 bits or fewer: the two floats of a `UniformGrid`.
//     4. The k values, each as fp32, as bf16, or as a sign (the lowest bit) and a grid level.

#include <cmath>
#ifdef __CUDACC__
#include <cuda/std/bit>
#endif

#include "codec/formats/half.h"
#include "codec/formats/topk.h"

namespace thinwire::topk {

// In device code, nvcc silently turns the standard library's bit counts into constants.
#ifdef __CUDACC__
namespace bits = ::cuda::std;
#else
namespace bits = std;
#endif

/// Appends bit fields to a buffer, lowest bit first, one 32-bit word at a time.
class BitWriter {
 public:
  THINWIRE_SHARED explicit BitWriter(std::byte* out) : out_(out) {}

  /// Appends a field of at most 32 bits.
  THINWIRE_SHARED void put(std::uint32_t field, std::size_t bits) {
    pending_ |= std::uint64_t{field} << used_;
    used_ += bits;
    for (; used_ >= 32; used_ -= 32, pending_ >>= 32, out_ += 4)
      store<std::uint32_t>(out_, pending_);
  }
  /// Appends any number of zero bits.
  THINWIRE_SHARED void skip(std::size_t bits) { put(0, bits); }
  /// Pads the last word with zeros, and writes it.
  THINWIRE_SHARED void finish() { skip(31); }

 private:
  std::byte* out_;
  std::uint64_t pending_ = 0;
  std::size_t used_ = 0;
};

// Reads a field of at most 32 bits that starts at bit `at`. No word beyond the field is touched.
THINWIRE_SHARED inline std::uint32_t read_bits(const std::byte* in, std::size_t at,
                                               std::size_t bits) {
  if (bits == 0) return 0;
  const std::uint64_t words = load<std::uint32_t>(in + at / 32 * 4) |
                              std::uint64_t{load<std::uint32_t>(in + (at + bits - 1) / 32 * 4)}
                                  << 32;
  return (words >> (at % 32)) & ((std::uint64_t{1} << bits) - 1);
}

/// The magnitudes that quantized values decode to: `base + level * step`.
struct UniformGrid {
  float base = 0;
  float step = 0;
};

// Rounds magnitudes to `count` evenly spaced levels, from the smallest to the largest.
struct MagnitudeQuantizer {
  THINWIRE_SHARED MagnitudeQuantizer(std::span<const float> values, int count)
      : smallest(std::fabs(values[0])) {
    double largest = smallest;
    for (const float x : values) {
      smallest = std::min<double>(smallest, std::fabs(x));
      largest = std::max<double>(largest, std::fabs(x));
    }
    gain = largest > smallest ? (count - 1) / (largest - smallest) : 0;
  }

  THINWIRE_SHARED int level_of(float x) const {
    return round_to_int(static_cast<float>((std::fabs(x) - smallest) * gain));
  }

  double smallest;  ///< The smallest magnitude.
  double gain;      ///< Steps per unit, or 0 if all magnitudes are equal.
};

// Fits the grid by least squares, given each magnitude's level. With two levels, the grid points
// are the means of the smaller and of the larger magnitudes.
THINWIRE_SHARED inline UniformGrid fit_grid(std::span<const float> values,
                                            const MagnitudeQuantizer& quantizer) {
  const double smallest = quantizer.smallest;
  double sum = 0;
  double level_sum = 0;
  double level_squares = 0;
  double products = 0;
  for (const float x : values) {
    const double excess = std::fabs(x) - smallest;
    const double level = quantizer.level_of(x);
    sum += excess;
    level_sum += level;
    level_squares += level * level;
    products += level * excess;
  }
  if (quantizer.gain == 0) return {static_cast<float>(smallest)};
  if (smallest == 0)
    return {0, static_cast<float>(products / level_squares)};  // Zeros must stay zeros.
  const auto count = static_cast<double>(values.size());
  const double step =
      (count * products - level_sum * sum) / (count * level_squares - level_sum * level_sum);
  return {static_cast<float>(smallest + (sum - step * level_sum) / count),
          static_cast<float>(step)};
}

/// The options of topk.
struct Scheme {
  float fraction = 0.01F;
  std::size_t block = kMaxBlockLength;
  std::size_t bits = 32;  ///< For each kept value.
};

// The bit offset of each section of a block of `count` values. The high parts start at 0.
struct Layout {
  constexpr Layout(const Scheme& scheme, std::size_t count)
      : k(std::max(round_to_int(scheme.fraction * static_cast<float>(count)), 1)),
        low_bits(bits::bit_width(count / k) - 1),
        low_parts(k + ((count - 1) >> low_bits)),
        grid(low_parts + k * low_bits),
        values(grid + (scheme.bits <= 8 ? 8 * sizeof(UniformGrid) : 0)),
        end(values + k * scheme.bits) {}

  std::size_t k;         ///< The number of values kept.
  std::size_t low_bits;  ///< The width of a position's low part.
  std::size_t low_parts;
  std::size_t grid;
  std::size_t values;
  std::size_t end;
};

/// Appends the kept values, after their grid if they are quantized. It may overwrite `kept`.
THINWIRE_SHARED inline void write_values(const Scheme& scheme, std::span<float> kept,
                                         BitWriter& writer) {
  // A non-finite value is always among the largest, so only the kept values need checking.
  bool finite = true;
  for (const float x : kept) finite &= is_finite(x);
  for (std::size_t j = 0; !finite && j < kept.size(); ++j) kept[j] = scheme.bits > 8 ? kNaN : 0;
  if (scheme.bits > 8) {
    for (const float x : kept) {
      writer.put(scheme.bits == 16 ? half::to_bfloat16(x) : std::bit_cast<std::uint32_t>(x),
                 scheme.bits);
    }
    return;
  }
  const MagnitudeQuantizer quantizer(kept, 1 << (scheme.bits - 1));
  const UniformGrid grid = fit_grid(kept, quantizer);
  writer.put(std::bit_cast<std::uint32_t>(finite ? grid.base : +kNaN), 32);
  writer.put(std::bit_cast<std::uint32_t>(grid.step), 32);
  for (const float x : kept) writer.put(quantizer.level_of(x) << 1 | (x < 0), scheme.bits);
}

/// Writes a block of `count` values, given the positions and the values that are kept. It may
/// overwrite `kept`.
THINWIRE_SHARED inline void write_block(const Scheme& scheme, std::size_t count,
                                        const std::uint16_t* indices, float* kept, std::byte* out) {
  const Layout layout(scheme, count);
  BitWriter writer(out);
  std::size_t high = 0;
  for (std::size_t j = 0; j < layout.k; ++j) {
    writer.skip((indices[j] >> layout.low_bits) - high);
    writer.put(1, 1);
    high = indices[j] >> layout.low_bits;
  }
  writer.skip(layout.low_parts - layout.k - high);
  for (std::size_t j = 0; j < layout.k; ++j)
    writer.put(indices[j] & ((1U << layout.low_bits) - 1), layout.low_bits);
  write_values(scheme, {kept, layout.k}, writer);
  writer.finish();
}

/// Writes a block's kept values to their positions in `out`, and leaves the other positions alone.
/// A block that had a non-finite value fills all of `out` with NaN.
THINWIRE_SHARED inline void read_block(const Scheme& scheme, const std::byte* in,
                                       std::span<float> out, Write write) {
  const Layout layout(scheme, out.size());
  const auto float_at = [in](std::size_t at) {
    return std::bit_cast<float>(read_bits(in, at, 32));
  };
  const UniformGrid grid = scheme.bits > 8
                               ? UniformGrid()
                               : UniformGrid{float_at(layout.grid), float_at(layout.grid + 32)};
  const auto value = [&](std::size_t j) {
    const std::uint32_t field = read_bits(in, layout.values + j * scheme.bits, scheme.bits);
    if (scheme.bits > 8) return std::bit_cast<float>(field << (32 - scheme.bits));
    const float magnitude = grid.base + grid.step * static_cast<float>(field >> 1);
    return (field & 1) != 0 ? -magnitude : magnitude;
  };

  if (magnitude_bits(value(0)) > kInfinityBits) {
    for (float& x : out) x = kNaN;
    return;
  }
  std::size_t j = 0;
  for (std::size_t at = 0; at < layout.low_parts; at += 32) {
    std::uint32_t ones = load<std::uint32_t>(in + at / 8);
    for (; ones != 0 && j < layout.k; ones &= ones - 1, ++j) {
      const std::size_t position =
          (at + bits::countr_zero(ones) - j) << layout.low_bits |
          read_bits(in, layout.low_parts + j * layout.low_bits, layout.low_bits);
      if (position < out.size()) put(write, value(j), out[position]);
    }
  }
}

}  // namespace thinwire::topk
