#pragma once

// int8 and int4: layout and scalar reference. A block is an fp32 step, in asymmetric mode an fp32
// centre, and then a two's-complement code for each value, which decodes to code x step + centre.
// 4-bit codes share a byte, the earlier one in the high half. The last block may be short.

#include <algorithm>

#include "codec/scalar.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::integer {

struct Scheme {
  std::size_t block = 256;
  bool asymmetric = false;
  /// DeepSpeed's grid: finer, as it spends no code on the top of the range, which is clamped.
  bool full = false;
  bool stochastic = false;

  constexpr std::size_t header_bytes() const { return (asymmetric ? 2 : 1) * sizeof(float); }
};

template <int kBits>
inline constexpr int kTopCode = (1 << (kBits - 1)) - 1;

template <int kBits>
constexpr int lowest_code(const Scheme& scheme) {
  return scheme.asymmetric || scheme.full ? -kTopCode<kBits> - 1 : -kTopCode<kBits>;
}

struct Grid {
  float step = 0;
  float centre = 0;
  float gain = 0;  ///< 1 / step, or 0 if all codes are 0.
};

inline constexpr float kSmallestReach = 0x1p-120F;  // Below it, the gain would overflow.

/// The grid that puts `steps` steps between its centre and a value `reach` away.
constexpr Grid grid_reaching(float reach, float steps, float centre, bool full) {
  if (reach < kSmallestReach) return {0, centre, 0};
  // Just below the largest float, so that the top code cannot round up to infinity.
  reach = std::min(reach, 0x1.fffff0p127F);
  const float gain = steps / reach;
  return {full ? 1 / gain : reach / steps, centre, gain};
}

/// `peak` is the largest of a block's `magnitude_bits`.
template <int kBits>
constexpr Grid symmetric_grid(std::uint32_t peak, bool full) {
  if (peak >= kInfinityBits) return {kNaN};
  return grid_reaching(std::bit_cast<float>(peak), kTopCode<kBits> + (full ? 1 : 0), 0, full);
}

/// `least` and `most` are the extremes of a block's `ordered_bits`.
template <int kBits>
constexpr Grid asymmetric_grid(std::int32_t least, std::int32_t most, bool full) {
  const float low = from_ordered_bits(least);
  const float high = from_ordered_bits(most);
  if (!is_finite(low) || !is_finite(high)) return {kNaN};
  if (low == high) return {0, low};
  // In halves, which cannot overflow.
  const float steps = kTopCode<kBits> + (full ? 1 : 0.5F);
  Grid grid = grid_reaching(high / 2 - low / 2, steps, high / 2 + low / 2, full);
  if (!full) grid.centre += grid.step / 2;  // There is one more code below 0 than above.
  return grid;
}

/// The key of the random numbers of the block that starts at value `first` of a run.
constexpr std::uint32_t block_key(Noise noise, std::size_t first) {
  return static_cast<std::uint32_t>(random_word(noise.seed, noise.first + first));
}

/// Uniform, and strictly between -1/2 and 1/2, so that a value on the grid stays there.
constexpr float dither(std::uint32_t key, std::uint32_t index) {
  return static_cast<float>((static_cast<std::int32_t>(scramble(key + index)) >> 15) | 1) *
         0x1p-17F;
}

/// Of value number `index` of a block.
template <int kBits>
constexpr int code_of(float x, const Grid& grid, const Scheme& scheme, std::uint32_t key,
                      std::uint32_t index) {
  float place = (x - grid.centre) * grid.gain;
  if (scheme.stochastic) place += dither(key, index);
  const int nearest = grid.gain == 0 ? 0 : round_to_int(place);
  return std::clamp(nearest, lowest_code<kBits>(scheme), +kTopCode<kBits>);
}

/// Of the code at the top of a byte.
template <int kBits>
constexpr float value_of(std::uint8_t on_top, const Grid& grid, const Scheme& scheme) {
  const float offset =
      static_cast<float>(static_cast<std::int8_t>(on_top) >> (8 - kBits)) * grid.step;
  return scheme.asymmetric ? offset + grid.centre : offset;
}

template <int kBits>
Grid grid_for(std::span<const float> values, const Scheme& scheme) {
  std::uint32_t peak = 0;
  std::int32_t least = ordered_bits(values[0]);
  std::int32_t most = least;
  for (const float x : values) {
    peak = std::max(peak, magnitude_bits(x));
    least = std::min(least, ordered_bits(x));
    most = std::max(most, ordered_bits(x));
  }
  return scheme.asymmetric ? asymmetric_grid<kBits>(least, most, scheme.full)
                           : symmetric_grid<kBits>(peak, scheme.full);
}

/// Returns where the codes go.
inline std::byte* store_grid(const Grid& grid, const Scheme& scheme, std::byte* out) {
  store(out, grid.step);
  if (scheme.asymmetric) store(out + sizeof(float), grid.centre);
  return out + scheme.header_bytes();
}

template <int kBits>
void encode(std::span<const float> values, const Scheme& scheme, Noise noise, std::byte* out) {
  for (std::size_t first = 0; first < values.size(); first += scheme.block) {
    const auto block = values.subspan(first, std::min(scheme.block, values.size() - first));
    const Grid grid = grid_for<kBits>(block, scheme);
    const std::uint32_t key = block_key(noise, first);
    out = store_grid(grid, scheme, out);
    for (std::size_t i = 0; i < block.size(); ++i) {
      const auto code = static_cast<std::byte>(code_of<kBits>(block[i], grid, scheme, key, i));
      if constexpr (kBits == 8) {
        out[i] = code;
      } else {
        out[i / 2] = i % 2 == 0 ? code << 4 : out[i / 2] | (code & std::byte{0xf});
      }
    }
    out += ceil_div(block.size() * kBits, 8);
  }
}

template <int kBits>
void decode(const std::byte* in, const Scheme& scheme, std::span<float> out, Write write) {
  for (std::size_t first = 0; first < out.size(); first += scheme.block) {
    const auto block = out.subspan(first, std::min(scheme.block, out.size() - first));
    const Grid grid{load<float>(in), scheme.asymmetric ? load<float>(in + sizeof(float)) : 0};
    in += scheme.header_bytes();
    for (std::size_t i = 0; i < block.size(); ++i) {
      const std::byte on_top = in[i * kBits / 8] << (i * kBits % 8);
      put(write, value_of<kBits>(static_cast<std::uint8_t>(on_top), grid, scheme), block[i]);
    }
    in += ceil_div(block.size() * kBits, 8);
  }
}

struct Kernels {
  void (*encode)(std::span<const float> values, const Scheme& scheme, Noise noise, std::byte* out);
  void (*decode)(const std::byte* in, const Scheme& scheme, std::span<float> out, Write write);
};

}  // namespace thinwire::integer
