#pragma once

// The EDEN kernels. codec/formats/eden.h has the layout and the scalar reference.
//
// One warp processes each block of 16 x 16 values. Lane l holds values l, l + 32 and so on, because
// the reference adds up squares in that order. Those values all lie in one column of the block,
// which the lane shares with the lane 16 away.

#include "codec/formats/eden.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

THINWIRE_DEVICE std::uint64_t seed_of(const StepBatch::Operand& operand) {
  return operand.scheme.seed_prefixed ? at<std::uint64_t>(operand.bytes - sizeof operand.seed)
                                      : operand.seed;
}

/// An EDEN block, as one lane sees it. `i` counts the lane's 8 values.
struct EdenBlock : FormatBlock {
  THINWIRE_DEVICE EdenBlock(const Tile& tile, const StepBatch::Operand& operand)
      : FormatBlock(tile, operand),
        staging(tile.shared.values + start),
        signs(eden::signs_of_column(seed_of(operand), (tile.first + start) / eden::kBlock,
                                    column())) {}

  THINWIRE_DEVICE static int column() { return lane_index() % 16; }
  THINWIRE_DEVICE static int row(int i) { return 2 * i + lane_index() / 16; }
  THINWIRE_DEVICE int apply_sign(int i, int value) const {
    return (signs >> row(i) & 1) != 0 ? -value : value;
  }
  /// One of the 16-bit words that hold the codes of this lane's column.
  THINWIRE_DEVICE std::uint16_t& word(int number) const {
    return at<std::uint16_t>(bytes + sizeof(float) + 2 * (16 * number + column()));
  }

  float* staging;  ///< Shared memory, for moving values between the lanes.
  unsigned signs;  ///< The random signs of this lane's column, a bit for each row.
};

/// The Walsh-Hadamard transform of a block: first across lanes, and then within each lane.
THINWIRE_DEVICE void hadamard(int (&y)[kPerThread]) {
  THINWIRE_UNROLL
  for (int stride = 1; stride < kWarpSize; stride *= 2) {
    const bool is_upper = (lane_index() & stride) != 0;
    for_each_value([&](int i) {
      y[i] = eden::saturate(shuffle_xor(y[i], stride) + (is_upper ? -y[i] : y[i]));
    });
  }
  THINWIRE_UNROLL
  for (int stride = 1; stride < kPerThread; stride *= 2) {
    for_each_value([&](int i) {
      if ((i & stride) != 0) return;
      const int first = y[i];
      y[i] = eden::saturate(first + y[i | stride]);
      y[i | stride] = eden::saturate(first - y[i | stride]);
    });
  }
}

THINWIRE_DEVICE float sum_of_squares(const Values& x) {
  float sum = 0;
  for_each_value([&](int i) { sum += x[i] * x[i]; });
  return warp_sum<kWarpSize>(sum);
}

template <int kBits>
THINWIRE_DEVICE void encode_eden(const Tile& tile, const Values& values,
                                 const StepBatch::Operand& to) {
  const EdenBlock block(tile, to);
  if (block.count <= 0) return;
  Values x;
  for_each_value(
      [&](int i) { block.staging[block.index() + i] = i < tile.remaining() ? values[i] : 0; });
  sync_warp();
  for_each_value([&](int i) { x[i] = block.staging[kWarpSize * i + lane_index()]; });
  sync_warp();

  float squares = sum_of_squares(x);
  float prescale = 1;
  if (!eden::in_range(squares)) {
    prescale = eden::prescale_for(squares);
    for_each_value([&](int i) { x[i] *= prescale; });
    squares = sum_of_squares(x);
  }
  float scale = squares == 0 ? 0 : +kNaN;
  std::uint64_t codes = 0;
  if (squares != 0 && is_finite(squares)) {
    const float norm = std::sqrt(squares);
    const float gain = eden::kNorm / norm;
    int y[kPerThread];
    for_each_value([&](int i) { y[i] = block.apply_sign(i, round_to_int(x[i] * gain)); });
    hadamard(y);
    int inner_product = 0;
    for_each_value([&](int i) {
      const std::uint64_t code = eden::code_of<kBits>(y[i]);
      inner_product += eden::magnitude_of(y[i]) * eden::value_of<kBits>(code & ~1U);
      codes |= code << (2 * i * kBits);
    });
    codes <<= block.row(0) * kBits;
    codes |= shuffle_xor(codes, 16);
    scale = eden::scale_for(norm, warp_sum<kWarpSize>(inner_product)) / prescale;
  }
  if (lane_index() == 0) at<float>(block.bytes) = scale;
  for (int word = block.row(0); word < kBits; word += 2) block.word(word) = codes >> (16 * word);
}

template <int kBits>
THINWIRE_DEVICE void decode_eden(const Tile& tile, const StepBatch::Operand& from, Values& x) {
  const EdenBlock block(tile, from);
  if (block.count <= 0) return for_each_value([&](int i) { x[i] = 0; });
  std::uint64_t codes = 0;
  for (int word = 0; word < kBits; ++word) codes |= std::uint64_t{block.word(word)} << (16 * word);
  codes >>= block.row(0) * kBits;
  const float scale = at<float>(block.bytes);
  int y[kPerThread];
  for_each_value([&](int i) { y[i] = eden::value_of<kBits>(codes >> (2 * i * kBits)); });
  hadamard(y);
  for_each_value([&](int i) {
    block.staging[kWarpSize * i + lane_index()] =
        canonical_nan(static_cast<float>(block.apply_sign(i, y[i])) * scale);
  });
  sync_warp();
  for_each_value([&](int i) { x[i] = block.staging[block.index() + i]; });
  sync_warp();
}

}  // namespace thinwire::gpu
