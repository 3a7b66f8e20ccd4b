#pragma once

// A block is a warp's. Here lane l holds values l, l + 32 and so on, as that is how the reference
// adds up squares. They all lie in one column, which it shares with the lane 16 away.

#include <cstdlib>
#include <type_traits>

#include "codec/formats/eden.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

THINWIRE_DEVICE std::uint64_t seed_of(const Steps::Operand& operand) {
  return operand.scheme.seed_in_front ? at<std::uint64_t>(operand.bytes - sizeof operand.seed)
                                      : operand.seed;
}

template <int kBits>
struct EdenBlock {
  THINWIRE_DEVICE EdenBlock(const Tile& tile, const Steps::Operand& operand)
      : start(warp_index() * static_cast<int>(eden::kBlock)),
        bytes(tile.bytes(operand) + warp_index() * static_cast<int>(eden::kBlockBytes<kBits>)),
        shared(tile.memory.values + start),
        signs(eden::signs_of_column(seed_of(operand), tile.first / eden::kBlock + warp_index(),
                                    column()) >>
              first_row()) {}

  THINWIRE_DEVICE static int column() { return lane_index() % 16; }
  /// The lane's value number i lies 2 i rows further down.
  THINWIRE_DEVICE static int first_row() { return lane_index() / 16; }
  THINWIRE_DEVICE bool negates(int i) const { return (signs >> 2 * i & 1) != 0; }
  THINWIRE_DEVICE std::byte* word(int number) const {
    return bytes + sizeof(float) + 2 * (16 * number + column());
  }

  int start;
  std::byte* bytes;
  float* shared;
  unsigned signs;
};

/// The first five rounds of the Walsh-Hadamard transform. They raise a norm of `eden::kNorm` to at
/// most 23,216, so nothing saturates, and two values can share a word and a shuffle.
THINWIRE_DEVICE void rotate_across_lanes(int (&y)[kOwn]) {
  THINWIRE_UNROLL
  for (int i = 0; i < kOwn; i += 2) {
    int pair = y[i] + y[i + 1] * 65536;
    THINWIRE_UNROLL
    for (int stride = 1; stride < kWarp; stride *= 2)
      pair = from_partner(pair, stride) + ((lane_index() & stride) != 0 ? -1 : 1) * pair;
    y[i] = static_cast<std::int16_t>(pair);
    y[i + 1] = (pair + 32768) >> 16;
  }
}

/// The last three rounds.
template <bool kSaturates>
THINWIRE_DEVICE void rotate_within_lane(int (&y)[kOwn]) {
  THINWIRE_UNROLL
  for (int stride = 1; stride < kOwn; stride *= 2) {
    each([&](int i) {
      if ((i & stride) != 0) return;
      const int sum = y[i] + y[i | stride];
      const int difference = y[i] - y[i | stride];
      y[i] = kSaturates ? eden::saturate(sum) : sum;
      y[i | stride] = kSaturates ? eden::saturate(difference) : difference;
    });
  }
}

/// As `eden::hadamard`. No round shrinks the largest value, so if the plain result fits 16 bits,
/// nothing would have saturated on the way.
THINWIRE_DEVICE void hadamard(int (&y)[kOwn]) {
  rotate_across_lanes(y);
  int plain[kOwn];
  each([&](int i) { plain[i] = y[i]; });
  rotate_within_lane</*kSaturates=*/false>(plain);
  int sizes = 0;
  each([&](int i) { sizes |= std::abs(plain[i]); });
  if (sizes > INT16_MAX) return rotate_within_lane</*kSaturates=*/true>(y);
  each([&](int i) { y[i] = plain[i]; });
}

THINWIRE_DEVICE float sum_of_squares(const Values& x) {
  float sum = x[0] * x[0];
  each([&](int i) { sum = i == 0 ? sum : sum + x[i] * x[i]; });
  return fold<kWarp>(sum);
}

template <int kBits>
THINWIRE_DEVICE std::uint64_t encode_eden(const Tile& tile, const Values& values,
                                          const Steps::Operand& to) {
  const EdenBlock<kBits> block(tile, to);
  if (!tile.regular && block.start >= tile.count) return 0;
  Values x;
  each([&](int i) { tile.memory.values[Tile::place() + i] = i < tile.own() ? values[i] : 0; });
  sync_warp();
  each([&](int i) { x[i] = block.shared[kWarp * i + lane_index()]; });
  sync_warp();

  float squares = sum_of_squares(x);
  float boost = 1;
  if (!eden::in_range(squares)) {
    boost = eden::boost_for(squares);
    each([&](int i) { x[i] *= boost; });
    squares = sum_of_squares(x);
  }
  float scale = squares == 0 ? 0 : +kNaN;
  std::conditional_t<kBits <= 2, std::uint32_t, std::uint64_t> codes = 0;
  if (squares != 0 && is_finite(squares)) {
    const float norm = std::sqrt(squares);
    const float gain = eden::kNorm / norm;
    int y[kOwn];
    each([&](int i) { y[i] = round_to_int(x[i] * (block.negates(i) ? -gain : gain)); });
    hadamard(y);
    int overlap = 0;
    each([&](int i) {
      const unsigned code = eden::code_of<kBits>(y[i]);
      overlap += eden::size_of(y[i]) * eden::value_of<kBits>(code & ~1U);
      codes += decltype(codes){code} << (2 * i * kBits);
    });
    codes <<= block.first_row() * kBits;
    codes |= from_partner(codes, 16);
    scale = eden::scale_for(norm, warp_sum(overlap));
    if (boost != 1) scale /= boost;
  }
  std::uint64_t checksum = lane_index() == 0 ? put(scale, block.bytes, to) : 0;
  THINWIRE_UNROLL
  for (int pair = 0; pair < kBits; pair += 2) {
    const int word = pair + block.first_row();
    if (word < kBits)
      checksum += put(static_cast<std::uint16_t>(codes >> (16 * word)), block.word(word), to);
  }
  return checksum;
}

template <int kBits>
THINWIRE_DEVICE void decode_eden(const Tile& tile, const Steps::Operand& from, Values& x) {
  const EdenBlock<kBits> block(tile, from);
  if (!tile.regular && block.start >= tile.count) return each([&](int i) { x[i] = 0; });
  std::uint64_t codes = 0;
  for (int word = 0; word < kBits; ++word)
    codes |= std::uint64_t{at<std::uint16_t>(block.word(word))} << (16 * word);
  codes >>= block.first_row() * kBits;
  const float scale = at<float>(block.bytes);
  int y[kOwn];
  each([&](int i) { y[i] = eden::value_of<kBits>(codes >> (2 * i * kBits)); });
  rotate_across_lanes(y);
  rotate_within_lane</*kSaturates=*/false>(y);  // 256 levels add up to less than 2^15.
  each([&](int i) { x[i] = static_cast<float>(block.negates(i) ? -y[i] : y[i]) * scale; });
  if (!is_finite(scale)) use_own_nans(x);
  each([&](int i) { block.shared[kWarp * i + lane_index()] = x[i]; });
  sync_warp();
  each([&](int i) { x[i] = tile.memory.values[Tile::place() + i]; });
  sync_warp();
}

}  // namespace thinwire::gpu
