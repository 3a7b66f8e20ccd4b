#pragma once

// int8 and int4: layout and scalar reference. A block is an fp32 step, then a two's-complement code
// for each value, which decodes to code x step. The largest magnitude gets the code ±127 or ±7.
// 4-bit codes share a byte, the earlier one in the high half. The last block may be short.

#include <algorithm>

#include "codec/scalar.h"
#include "core/bytes.h"

namespace thinwire::integer {

template <int kBits>
constexpr std::size_t block_bytes(std::size_t count) {
  return sizeof(float) + ceil_div(count * kBits, 8);
}

struct Grid {
  float step;
  float gain;  ///< 1 / step, or 0 if all codes are 0.
};

/// `peak` is the largest of a block's `magnitude_bits`.
template <int kBits>
constexpr Grid grid_for(std::uint32_t peak) {
  constexpr float kTopCode = (1 << (kBits - 1)) - 1;
  if (peak >= kInfinityBits) return {kNaN, 0};
  if (peak < magnitude_bits(0x1p-120F)) return {0, 0};  // The gain would overflow.
  // Just below the largest float, so that the top code cannot round up to infinity.
  const float size = std::min(std::bit_cast<float>(peak), 0x1.fffff0p127F);
  return {size / kTopCode, kTopCode / size};
}

template <int kBits>
void encode_block(std::span<const float> values, std::byte* out) {
  std::uint32_t peak = 0;
  for (const float x : values) peak = std::max(peak, magnitude_bits(x));
  const Grid grid = grid_for<kBits>(peak);
  store(out, grid.step);
  out += sizeof(float);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto code =
        static_cast<std::byte>(grid.gain == 0 ? 0 : round_to_int(values[i] * grid.gain));
    if constexpr (kBits == 8) {
      out[i] = code;
    } else {
      out[i / 2] = i % 2 == 0 ? code << 4 : out[i / 2] | (code & std::byte{0xf});
    }
  }
}

template <int kBits>
void decode_block(const std::byte* in, std::span<float> out, Write write) {
  const auto step = load<float>(in);
  in += sizeof(float);
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::byte on_top = in[i * kBits / 8] << (i * kBits % 8);
    const int code = static_cast<std::int8_t>(on_top) >> (8 - kBits);
    put(write, static_cast<float>(code) * step, out[i]);
  }
}

template <int kBits>
void encode(std::span<const float> values, std::size_t block, std::byte* out) {
  for (std::size_t i = 0; i < values.size(); i += block, out += block_bytes<kBits>(block)) {
    encode_block<kBits>(values.subspan(i, std::min(block, values.size() - i)), out);
  }
}

template <int kBits>
void decode(const std::byte* in, std::size_t block, std::span<float> out, Write write) {
  for (std::size_t i = 0; i < out.size(); i += block, in += block_bytes<kBits>(block)) {
    decode_block<kBits>(in, out.subspan(i, std::min(block, out.size() - i)), write);
  }
}

struct Kernels {
  void (*encode)(std::span<const float> values, std::size_t block, std::byte* out);
  void (*decode)(const std::byte* in, std::size_t block, std::span<float> out, Write write);
};

}  // namespace thinwire::integer
