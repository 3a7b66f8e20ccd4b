#pragma once

#include "codec/formats/int.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

/// A thread's codes are `kBits` bytes.
template <int kBits>
struct IntBlock : Block {
  THINWIRE_DEVICE IntBlock(const Tile& tile, const Steps::Operand& operand)
      : Block(tile, operand),
        scheme{0, (operand.scheme.variant & 1) != 0, (operand.scheme.variant & 2) != 0,
               (operand.scheme.variant & 4) != 0},
        codes(bytes + scheme.header_bytes() + index() / kOwn * kBits),
        code_bytes((std::min(tile.own(), +kOwn) * kBits + 7) / 8) {}

  /// Where in its word a value's code begins.
  static constexpr int shift_of(int i) { return kBits == 8 ? i % 4 * 8 : (i ^ 1) * 4; }

  integer::Scheme scheme;
  std::byte* codes;
  int code_bytes;
};

template <int kBits>
THINWIRE_DEVICE integer::Grid grid_of(const Tile& tile, const IntBlock<kBits>& block,
                                      const Values& x) {
  if (!block.scheme.asymmetric)
    return integer::symmetric_grid<kBits>(peak_of(tile, block, x), block.scheme.full);
  int most = INT32_MIN;
  int least_inverted = INT32_MIN;
  each([&](int i) {
    if (i >= tile.own()) return;
    most = std::max(most, ordered_bits(x[i]));
    least_inverted = std::max(least_inverted, ~ordered_bits(x[i]));
  });
  most = largest(most, block.threads(), tile.memory.spare);
  least_inverted = largest(least_inverted, block.threads(), tile.memory.spare);
  return integer::asymmetric_grid<kBits>(~least_inverted, most, block.scheme.full);
}

template <int kBits>
THINWIRE_DEVICE void encode_int(const Tile& tile, const Values& x, const Steps::Operand& to) {
  const IntBlock<kBits> block(tile, to);
  const integer::Grid grid = grid_of(tile, block, x);
  if (tile.own() <= 0) return;
  if (block.index() == 0) {
    at<float>(block.bytes) = grid.step;
    if (block.scheme.asymmetric) at<float>(block.bytes + sizeof(float)) = grid.centre;
  }
  const std::uint32_t key =
      block.scheme.stochastic ? integer::block_key({to.seed, tile.first}, block.start) : 0;
  std::uint32_t words[kBits / 4] = {};
  each([&](int i) {
    const int code = integer::code_of<kBits>(x[i], grid, block.scheme, key, block.index() + i);
    words[i * kBits / 32] |= (i < tile.own() ? code & ((1U << kBits) - 1) : 0) << block.shift_of(i);
  });
  if (block.code_bytes == kBits) {
    for (int i = 0; i < kBits / 4; ++i) at<std::uint32_t>(block.codes + 4 * i) = words[i];
    return;
  }
  THINWIRE_UNROLL
  for (int i = 0; i < kBits; ++i) {
    if (i < block.code_bytes) at<std::uint8_t>(block.codes + i) = words[i / 4] >> (i % 4 * 8);
  }
}

template <int kBits>
THINWIRE_DEVICE void decode_int(const Tile& tile, const Steps::Operand& from, Values& x) {
  const IntBlock<kBits> block(tile, from);
  integer::Grid grid;
  std::uint32_t words[kBits / 4] = {};
  if (tile.own() > 0) {
    grid = {at<float>(block.bytes),
            block.scheme.asymmetric ? at<float>(block.bytes + sizeof(float)) : 0};
  }
  if (block.code_bytes == kBits) {
    for (int i = 0; i < kBits / 4; ++i) words[i] = at<std::uint32_t>(block.codes + 4 * i);
  } else {
    THINWIRE_UNROLL
    for (int i = 0; i < kBits; ++i) {
      if (i < block.code_bytes)
        words[i / 4] |= std::uint32_t{at<std::uint8_t>(block.codes + i)} << (i % 4 * 8);
    }
  }
  each([&](int i) {
    const std::uint8_t on_top = words[i * kBits / 32] >> block.shift_of(i) << (8 - kBits);
    x[i] = with_own_nan(integer::value_of<kBits>(on_top, grid, block.scheme));
  });
}

}  // namespace thinwire::gpu
