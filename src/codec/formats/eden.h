#pragma once

// EDEN (Vargaftik et al., ICML 2022): layout and scalar reference.
//
// Random signs and a Walsh-Hadamard transform make any block look normally distributed. Each
// rotated value is rounded to the nearest Lloyd-Max level. The block's scale is chosen so that the
// decoded block's projection on the original equals the original, which makes the errors average
// out.
//
// The rotation preserves a block's norm, so the range of the rotated values is known beforehand,
// and the rotation runs in 16-bit fixed point. That gives twice as many SIMD lanes as fp32, and no
// rounding on which processors could differ.
//
// A block of 256 values, zero-padded if short, is 16 rows of 16 columns. It is stored as an fp32
// scale and then one row of 16-bit words per code bit. The words of a column, taken together, hold
// the column's 16 codes from the lowest bit up. A code is 2 x (level index) + (1 if negative).

#include <algorithm>
#include <array>
#include <cmath>

#include "codec/scalar.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::eden {

inline constexpr std::size_t kSide = 16;
inline constexpr std::size_t kBlock = kSide * kSide;
template <int kBits>
inline constexpr std::size_t kBlockBytes = sizeof(float) + kBlock* kBits / 8;

/// A block is scaled to this norm, which is then the standard deviation of its rotated values. Sums
/// saturate at 8 standard deviations, which fewer than one value in 10^13 reaches, whatever the
/// data.
inline constexpr float kNorm = 4096;

/// The positive half of a symmetric quantizer.
struct Quantizer {
  /// The levels are at most 127, so that the sum of 256 of them fits 16 bits.
  alignas(16) std::array<std::uint8_t, 16> levels;
  /// The boundaries between the levels, in standard deviations x `kNorm`.
  std::array<std::int16_t, 7> thresholds;
};

/// The Lloyd-Max quantizers of the standard normal (Max, 1960), by number of bits.
inline constexpr std::array<Quantizer, 5> kQuantizers{{
    {},
    {{127}, {}},
    {{38, 127}, {4021}},
    {{14, 45, 79, 127}, {2050, 4301, 7160}},
    {{6, 18, 31, 44, 58, 75, 96, 127}, {1058, 2140, 3275, 4503, 5886, 7551, 9834}},
}};
template <int kBits>
inline constexpr std::size_t kThresholds = (1 << (kBits - 1)) - 1;

/// A block's random signs. Bit `row` of word `column` says whether that value is negated.
using Signs = std::array<std::uint16_t, kSide>;

constexpr Signs signs_of(std::uint64_t seed, std::size_t block) {
  std::array<std::uint64_t, 4> words{};
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = random_word(seed, 4 * block + i);
  return std::bit_cast<Signs>(words);
}

/// One word of `signs_of`, for the CUDA kernel.
constexpr std::uint16_t signs_of_column(std::uint64_t seed, std::size_t block, std::size_t column) {
  return random_word(seed, 4 * block + column / 4) >> (column % 4 * 16);
}

constexpr int sign_at(const Signs& signs, std::size_t i) {
  return ((signs[i % kSide] >> (i / kSide)) & 1) != 0 ? -1 : 1;
}

/// Square i is added to partial sum i mod `kPartialSums`, and `tree_sum` then adds the partial
/// sums. The fixed order gives every kernel the same bits.
inline constexpr std::size_t kPartialSums = 32;

constexpr float sum_of_squares(const std::array<float, kBlock>& x) {
  float sums[kPartialSums] = {};
  for (std::size_t i = 0; i < kBlock; ++i) sums[i % kPartialSums] += x[i] * x[i];
  return tree_sum(sums);
}

/// Whether a sum of squares is far from both overflow and underflow.
constexpr bool in_range(float squares) { return squares >= 0x1p-100F && squares <= 0x1p100F; }

/// The factor that brings a block into range if its sum of squares is not `in_range`.
constexpr float prescale_for(float squares) { return squares < 1 ? 0x1p100F : 0x1p-80F; }

constexpr int saturate(int sum) { return std::clamp(sum, INT16_MIN, INT16_MAX); }
constexpr int magnitude_of(int rotated) {
  return std::min(rotated < 0 ? -rotated : rotated, INT16_MAX);
}

template <int kBits>
constexpr unsigned code_of(int rotated) {
  constexpr auto kLimits = kQuantizers[kBits].thresholds;
  unsigned level = 0;
  for (std::size_t i = 0; i != kThresholds<kBits>; ++i) level += magnitude_of(rotated) > kLimits[i];
  return 2 * level + (rotated < 0 ? 1 : 0);
}

/// The signed level of the code in the lowest bits of `code`.
template <int kBits>
constexpr int value_of(std::uint64_t code) {
  constexpr std::uint64_t kLevels =
      std::bit_cast<std::array<std::uint64_t, 2>>(kQuantizers[kBits].levels)[0];
  const int level = static_cast<int>(kLevels >> (code % (1 << kBits) / 2 * 8) & 0xff);
  return code % 2 == 0 ? level : -level;
}

/// A block's scale. `inner_product` is that of the rotated block with its quantized levels.
constexpr float scale_for(float norm, std::int32_t inner_product) {
  return norm * kNorm / static_cast<float>(inner_product);
}

/// The unnormalized Walsh-Hadamard transform, in place, with sums that saturate at 16 bits.
constexpr void hadamard(std::array<int, kBlock>& y) {
  for (std::size_t stride = 1; stride < kBlock; stride *= 2) {
    for (std::size_t i = 0; i < kBlock; ++i) {
      if ((i & stride) != 0) continue;
      const int a = y[i];
      const int b = y[i + stride];
      y[i] = saturate(a + b);
      y[i + stride] = saturate(a - b);
    }
  }
}

template <int kBits>
void encode_block(std::span<const float> values, const Signs& signs, std::byte* out) {
  std::array<float, kBlock> x{};
  std::copy(values.begin(), values.end(), x.begin());
  float squares = sum_of_squares(x);
  float prescale = 1;
  if (!in_range(squares)) {
    prescale = prescale_for(squares);
    for (float& value : x) value *= prescale;
    squares = sum_of_squares(x);
  }
  if (squares == 0 || !std::isfinite(squares)) {
    std::fill_n(out, kBlockBytes<kBits>, std::byte{0});
    if (squares != 0) store(out, kNaN);
    return;
  }

  const float norm = std::sqrt(squares);
  const float gain = kNorm / norm;
  std::array<int, kBlock> y{};
  for (std::size_t i = 0; i < kBlock; ++i) y[i] = sign_at(signs, i) * round_to_int(x[i] * gain);
  hadamard(y);

  std::array<std::uint64_t, kSide> columns{};
  std::int32_t inner_product = 0;
  for (std::size_t i = 0; i < kBlock; ++i) {
    const std::uint64_t code = code_of<kBits>(y[i]);
    inner_product += magnitude_of(y[i]) * value_of<kBits>(code & ~1U);
    columns[i % kSide] |= code << (i / kSide * kBits);
  }
  store(out, scale_for(norm, inner_product) / prescale);
  for (std::size_t word = 0; word < kSide * kBits; ++word) {
    const auto bits = static_cast<std::uint16_t>(columns[word % kSide] >> (word / kSide * 16));
    store(out + sizeof(float) + 2 * word, bits);
  }
}

template <int kBits>
void decode_block(const std::byte* in, const Signs& signs, std::span<float> out, Write write) {
  std::array<std::uint64_t, kSide> columns{};
  for (std::size_t word = 0; word < kSide * kBits; ++word) {
    const std::uint64_t bits = load<std::uint16_t>(in + sizeof(float) + 2 * word);
    columns[word % kSide] |= bits << (word / kSide * 16);
  }
  std::array<int, kBlock> y{};
  for (std::size_t i = 0; i < kBlock; ++i) {
    y[i] = value_of<kBits>(columns[i % kSide] >> (i / kSide * kBits));
  }
  hadamard(y);
  const auto scale = load<float>(in);
  for (std::size_t i = 0; i < out.size(); ++i) {
    put(write, static_cast<float>(sign_at(signs, i) * y[i]) * scale, out[i]);
  }
}

template <int kBits>
void encode(std::span<const float> values, Noise noise, std::byte* out) {
  for (std::size_t i = 0; i < values.size(); i += kBlock, out += kBlockBytes<kBits>) {
    encode_block<kBits>(values.subspan(i, std::min(kBlock, values.size() - i)),
                        signs_of(noise.seed, (noise.first + i) / kBlock), out);
  }
}

template <int kBits>
void decode(const std::byte* in, Noise noise, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); i += kBlock, in += kBlockBytes<kBits>) {
    decode_block<kBits>(in, signs_of(noise.seed, (noise.first + i) / kBlock),
                        out.subspan(i, std::min(kBlock, out.size() - i)), write);
  }
}

struct Kernels {
  void (*encode)(std::span<const float> values, Noise noise, std::byte* out);
  void (*decode)(const std::byte* in, Noise noise, std::span<float> out, Write write);
};

}  // namespace thinwire::eden
