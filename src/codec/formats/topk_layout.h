#pragma once

// topk: the layout. A block is a string of bits, lowest first, padded to 32:
//
//     the high parts of the k positions   the j-th sets bit number (high part + j)
//     their low parts                     together an Elias-Fano list, log2(n / k) + 2 bits each
//     for 8 bits or fewer, two floats     the smallest magnitude, and the step to the next
//     the k values                        fp32, bf16, or a sign (lowest) and a count of steps

#include <cmath>
#ifdef __CUDACC__
#include <cuda/std/bit>
#endif

#include "codec/formats/half.h"
#include "codec/formats/topk.h"

namespace thinwire::topk {

// For a device, nvcc silently turns the standard library's bit counts into constants.
#ifdef __CUDACC__
namespace bits = ::cuda::std;
#else
namespace bits = std;
#endif

class BitWriter {
 public:
  THINWIRE_SHARED explicit BitWriter(std::byte* out) : out_(out) {}

  /// At most 32 bits.
  THINWIRE_SHARED void put(std::uint32_t field, std::size_t bits) {
    pending_ |= std::uint64_t{field} << used_;
    used_ += bits;
    for (; used_ >= 32; used_ -= 32, pending_ >>= 32, out_ += 4)
      store<std::uint32_t>(out_, pending_);
  }
  /// Any number of zeros.
  THINWIRE_SHARED void skip(std::size_t bits) { put(0, bits); }
  THINWIRE_SHARED void finish() { skip(31); }

 private:
  std::byte* out_;
  std::uint64_t pending_ = 0;
  std::size_t used_ = 0;
};

// At most 32 bits, from bit `at` on. It reads no word beyond them.
THINWIRE_SHARED inline std::uint32_t field_at(const std::byte* in, std::size_t at,
                                              std::size_t bits) {
  if (bits == 0) return 0;
  const std::uint64_t words = load<std::uint32_t>(in + at / 32 * 4) |
                              std::uint64_t{load<std::uint32_t>(in + (at + bits - 1) / 32 * 4)}
                                  << 32;
  return (words >> (at % 32)) & ((std::uint64_t{1} << bits) - 1);
}

struct Ladder {
  float base = 0;
  float step = 0;
};

// Puts magnitudes on evenly spaced rungs, from the least to the most.
struct Rungs {
  THINWIRE_SHARED Rungs(std::span<const float> values, int count) : least(std::fabs(values[0])) {
    double most = least;
    for (const float x : values) {
      least = std::min<double>(least, std::fabs(x));
      most = std::max<double>(most, std::fabs(x));
    }
    gain = most > least ? (count - 1) / (most - least) : 0;
  }

  THINWIRE_SHARED int of(float x) const {
    return round_to_int(static_cast<float>((std::fabs(x) - least) * gain));
  }

  double least;
  double gain;
};

// Moves the rungs to where they fit their magnitudes best. With two, those are the means of the
// smaller and of the larger ones.
THINWIRE_SHARED inline Ladder fit_ladder(std::span<const float> values, const Rungs& rungs) {
  const double least = rungs.least;
  double sum = 0;
  double rung_sum = 0;
  double rung_squares = 0;
  double products = 0;
  for (const float x : values) {
    const double above = std::fabs(x) - least;
    const double rung = rungs.of(x);
    sum += above;
    rung_sum += rung;
    rung_squares += rung * rung;
    products += rung * above;
  }
  if (rungs.gain == 0) return {static_cast<float>(least)};
  if (least == 0)
    return {0, static_cast<float>(products / rung_squares)};  // Zeros must stay zeros.
  const auto count = static_cast<double>(values.size());
  const double step =
      (count * products - rung_sum * sum) / (count * rung_squares - rung_sum * rung_sum);
  return {static_cast<float>(least + (sum - step * rung_sum) / count), static_cast<float>(step)};
}

struct Scheme {
  float fraction = 0.01F;
  std::size_t block = kLongestBlock;
  std::size_t bits = 32;
};

// Where the fields of a block of `count` values begin, in bits.
struct Layout {
  constexpr Layout(const Scheme& scheme, std::size_t count)
      : k(std::max(round_to_int(scheme.fraction * static_cast<float>(count)), 1)),
        low_bits(bits::bit_width(count / k) - 1),
        lows(k + ((count - 1) >> low_bits)),
        ladder(lows + k * low_bits),
        values(ladder + (scheme.bits <= 8 ? 8 * sizeof(Ladder) : 0)),
        end(values + k * scheme.bits) {}

  std::size_t k;
  std::size_t low_bits;
  std::size_t lows;
  std::size_t ladder;
  std::size_t values;
  std::size_t end;
};

THINWIRE_SHARED inline void write_values(const Scheme& scheme, std::span<float> kept,
                                         BitWriter& writer) {
  // A value that is not finite is always among the largest.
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
  const Rungs rungs(kept, 1 << (scheme.bits - 1));
  const Ladder ladder = fit_ladder(kept, rungs);
  writer.put(std::bit_cast<std::uint32_t>(finite ? ladder.base : +kNaN), 32);
  writer.put(std::bit_cast<std::uint32_t>(ladder.step), 32);
  for (const float x : kept) writer.put(rungs.of(x) << 1 | (x < 0), scheme.bits);
}

/// A block of `count` values, of which those at the `chosen` positions are `kept`. It may change
/// them.
THINWIRE_SHARED inline void write_block(const Scheme& scheme, std::size_t count,
                                        const std::uint16_t* chosen, float* kept, std::byte* out) {
  const Layout layout(scheme, count);
  BitWriter writer(out);
  std::size_t high = 0;
  for (std::size_t j = 0; j < layout.k; ++j) {
    writer.skip((chosen[j] >> layout.low_bits) - high);
    writer.put(1, 1);
    high = chosen[j] >> layout.low_bits;
  }
  writer.skip(layout.lows - layout.k - high);
  for (std::size_t j = 0; j < layout.k; ++j)
    writer.put(chosen[j] & ((1U << layout.low_bits) - 1), layout.low_bits);
  write_values(scheme, {kept, layout.k}, writer);
  writer.finish();
}

/// Puts a block's kept values in their places, and leaves the others alone unless it is not finite.
THINWIRE_SHARED inline void read_block(const Scheme& scheme, const std::byte* in,
                                       std::span<float> out, Write write) {
  const Layout layout(scheme, out.size());
  const auto float_at = [in](std::size_t at) { return std::bit_cast<float>(field_at(in, at, 32)); };
  const Ladder ladder =
      scheme.bits > 8 ? Ladder() : Ladder{float_at(layout.ladder), float_at(layout.ladder + 32)};
  const auto value = [&](std::size_t j) {
    const std::uint32_t field = field_at(in, layout.values + j * scheme.bits, scheme.bits);
    if (scheme.bits > 8) return std::bit_cast<float>(field << (32 - scheme.bits));
    const float size = ladder.base + ladder.step * static_cast<float>(field >> 1);
    return (field & 1) != 0 ? -size : size;
  };

  if (magnitude_bits(value(0)) > kInfinityBits) {
    for (float& x : out) x = kNaN;
    return;
  }
  std::size_t j = 0;
  for (std::size_t at = 0; at < layout.lows; at += 32) {
    std::uint32_t ones = load<std::uint32_t>(in + at / 8);
    for (; ones != 0 && j < layout.k; ones &= ones - 1, ++j) {
      const std::size_t position = (at + bits::countr_zero(ones) - j) << layout.low_bits |
                                   field_at(in, layout.lows + j * layout.low_bits, layout.low_bits);
      if (position < out.size()) put(write, value(j), out[position]);
    }
  }
}

}  // namespace thinwire::topk
