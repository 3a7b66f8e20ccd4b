#pragma once

// The int8 and int4 kernels. codec/formats/int.h defines the layout.

#include "codec/formats/int.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

/// An int8 or int4 block, as one thread sees it. A thread's 8 codes take `kBits` bytes.
template <int kBits>
struct IntBlock : FormatBlock {
  THINWIRE_DEVICE IntBlock(const Tile& tile, const StepBatch::Operand& operand)
      : FormatBlock(tile, operand),
        scheme{0, (operand.scheme.variant & 1) != 0, (operand.scheme.variant & 2) != 0,
               (operand.scheme.variant & 4) != 0},
        codes(bytes + scheme.header_bytes() + index() / kPerThread * kBits),
        code_bytes((std::min(tile.remaining(), +kPerThread) * kBits + 7) / 8) {}

  /// The bit offset of the code of value `i` in its 32-bit word.
  static constexpr int shift_of(int i) { return kBits == 8 ? i % 4 * 8 : (i ^ 1) * 4; }

  integer::Scheme scheme;
  std::byte* codes;  ///< This thread's codes.
  int code_bytes;    ///< Their size, which is below `kBits` at the end of the tile.
};

/// The grid of this thread's block. The minimum is found as the maximum of the inverted bits.
template <int kBits>
THINWIRE_DEVICE integer::Grid grid_of(const Tile& tile, const IntBlock<kBits>& block,
                                      const Values& x) {
  if (!block.scheme.asymmetric)
    return integer::symmetric_grid<kBits>(peak_of(tile, block, x), block.scheme.full_grid);
  int max_bits = INT32_MIN;
  int inverted_min_bits = INT32_MIN;
  for_each_value([&](int i) {
    if (i >= tile.remaining()) return;
    max_bits = std::max(max_bits, ordered_bits(x[i]));
    inverted_min_bits = std::max(inverted_min_bits, ~ordered_bits(x[i]));
  });
  max_bits = reduce_max(max_bits, block.threads(), tile.shared.scratch);
  inverted_min_bits = reduce_max(inverted_min_bits, block.threads(), tile.shared.scratch);
  return integer::asymmetric_grid<kBits>(~inverted_min_bits, max_bits, block.scheme.full_grid);
}

template <int kBits>
THINWIRE_DEVICE void encode_int(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  const IntBlock<kBits> block(tile, to);
  const integer::Grid grid = grid_of(tile, block, x);
  if (tile.remaining() <= 0) return;
  if (block.index() == 0) {
    at<float>(block.bytes) = grid.step;
    if (block.scheme.asymmetric) at<float>(block.bytes + sizeof(float)) = grid.centre;
  }
  const std::uint32_t key =
      block.scheme.stochastic ? integer::block_key({to.seed, tile.first}, block.start) : 0;
  std::uint32_t words[kBits / 4] = {};
  for_each_value([&](int i) {
    const int code = integer::code_of<kBits>(x[i], grid, block.scheme, key, block.index() + i);
    words[i * kBits / 32] |= (i < tile.remaining() ? code & ((1U << kBits) - 1) : 0)
                             << block.shift_of(i);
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
THINWIRE_DEVICE void decode_int(const Tile& tile, const StepBatch::Operand& from, Values& x) {
  const IntBlock<kBits> block(tile, from);
  integer::Grid grid;
  std::uint32_t words[kBits / 4] = {};
  if (tile.remaining() > 0) {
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
  for_each_value([&](int i) {
    const std::uint8_t code_byte = words[i * kBits / 32] >> block.shift_of(i) << (8 - kBits);
    x[i] = canonical_nan(integer::value_of<kBits>(code_byte, grid, block.scheme));
  });
}

}  // namespace thinwire::gpu
