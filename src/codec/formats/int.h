#pragma once

// int8 and int4: layout and scalar reference. A block stores an fp32 step, in asymmetric mode an
// fp32 centre, and then a two's-complement code for each value. A code decodes to code x step +
// centre. Two 4-bit codes share a byte, with the earlier one in the high half. The last block may
// be short.

#include <algorithm>

#include "codec/scalar.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::integer {

/// The options of int8 and int4.
struct Scheme {
  std::size_t block = 256;
  bool asymmetric = false;
  /// Selects DeepSpeed's grid. It is finer, because it has no code for the top of the range and
  /// clamps values there.
  bool full_grid = false;
  bool stochastic = false;

  constexpr std::size_t header_bytes() const { return (asymmetric ? 2 : 1) * sizeof(float); }
};

template <int kBits>
inline constexpr int kMaxCode = (1 << (kBits - 1)) - 1;

template <int kBits>
constexpr int min_code(const Scheme& scheme) {
  return scheme.asymmetric || scheme.full_grid ? -kMaxCode<kBits> - 1 : -kMaxCode<kBits>;
}

/// The evenly spaced values that a block's codes stand for.
struct Grid {
  float step = 0;
  float centre = 0;
  float gain = 0;  ///< 1 / step, or 0 if all codes are 0.
};

// Below this radius, the gain would overflow.
inline constexpr float kMinRadius = 0x1p-120F;

/// The grid that has `steps` steps between its centre and a value `radius` away.
constexpr Grid grid_with_radius(float radius, float steps, float centre, bool full_grid) {
  if (radius < kMinRadius) return {0, centre, 0};
  // The radius stays just below the largest float, so that the top code cannot decode to infinity.
  radius = std::min(radius, 0x1.fffff0p127F);
  const float gain = steps / radius;
  return {full_grid ? 1 / gain : radius / steps, centre, gain};
}

/// `peak` is the largest of a block's `magnitude_bits`.
template <int kBits>
constexpr Grid symmetric_grid(std::uint32_t peak, bool full_grid) {
  if (peak >= kInfinityBits) return {kNaN};
  return grid_with_radius(std::bit_cast<float>(peak), kMaxCode<kBits> + (full_grid ? 1 : 0), 0,
                          full_grid);
}

/// `min_bits` and `max_bits` are the extremes of a block's `ordered_bits`.
template <int kBits>
constexpr Grid asymmetric_grid(std::int32_t min_bits, std::int32_t max_bits, bool full_grid) {
  const float low = from_ordered_bits(min_bits);
  const float high = from_ordered_bits(max_bits);
  if (!is_finite(low) || !is_finite(high)) return {kNaN};
  if (low == high) return {0, low};
  // The bounds are halved first, so that their sum and difference cannot overflow.
  const float steps = kMaxCode<kBits> + (full_grid ? 1 : 0.5F);
  Grid grid = grid_with_radius(high / 2 - low / 2, steps, high / 2 + low / 2, full_grid);
  if (!full_grid) grid.centre += grid.step / 2;  // There is one more code below 0 than above.
  return grid;
}

/// The key for stochastic rounding in the block that starts at index `first` of the values being
/// encoded.
constexpr std::uint32_t block_key(Noise noise, std::size_t first) {
  return static_cast<std::uint32_t>(random_word(noise.seed, noise.first + first));
}

/// The noise of stochastic rounding. It is uniform and strictly between -1/2 and 1/2, so that a
/// value on the grid stays there.
constexpr float dither(std::uint32_t key, std::uint32_t index) {
  return static_cast<float>((static_cast<std::int32_t>(scramble(key + index)) >> 15) | 1) *
         0x1p-17F;
}

/// The code of `x`, which is value `index` of its block.
template <int kBits>
constexpr int code_of(float x, const Grid& grid, const Scheme& scheme, std::uint32_t key,
                      std::uint32_t index) {
  float position = (x - grid.centre) * grid.gain;
  if (scheme.stochastic) position += dither(key, index);
  const int nearest = grid.gain == 0 ? 0 : round_to_int(position);
  return std::clamp(nearest, min_code<kBits>(scheme), +kMaxCode<kBits>);
}

/// Decodes the code in the top `kBits` bits of `code_byte`.
template <int kBits>
constexpr float value_of(std::uint8_t code_byte, const Grid& grid, const Scheme& scheme) {
  const float offset =
      static_cast<float>(static_cast<std::int8_t>(code_byte) >> (8 - kBits)) * grid.step;
  return scheme.asymmetric ? offset + grid.centre : offset;
}

template <int kBits>
Grid grid_for(std::span<const float> values, const Scheme& scheme) {
  if (!scheme.asymmetric)
    return symmetric_grid<kBits>(max_magnitude_bits(values), scheme.full_grid);
  const auto [min_bits, max_bits] = min_max_bits(values);
  return asymmetric_grid<kBits>(min_bits, max_bits, scheme.full_grid);
}

/// Writes a block's header, and returns where its codes begin.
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
      const std::byte code_byte = in[i * kBits / 8] << (i * kBits % 8);
      put(write, value_of<kBits>(static_cast<std::uint8_t>(code_byte), grid, scheme), block[i]);
    }
    in += ceil_div(block.size() * kBits, 8);
  }
}

struct Kernels {
  void (*encode)(std::span<const float> values, const Scheme& scheme, Noise noise, std::byte* out);
  void (*decode)(const std::byte* in, const Scheme& scheme, std::span<float> out, Write write);
};

}  // namespace thinwire::integer
