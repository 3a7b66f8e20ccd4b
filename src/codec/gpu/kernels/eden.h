#pragma once

// A block is a warp's. Here lane l holds values l, l + 32 and so on, as that is how the reference
// adds up squares. They all lie in one column, which it shares with the lane 16 away.

#include "codec/formats/eden.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

THINWIRE_DEVICE std::uint64_t seed_of(const Steps::Operand& operand) {
  return operand.scheme.seed_in_front ? at<std::uint64_t>(operand.bytes - sizeof operand.seed)
                                      : operand.seed;
}

struct EdenBlock : Block {
  THINWIRE_DEVICE EdenBlock(const Tile& tile, const Steps::Operand& operand)
      : Block(tile, operand),
        shared(tile.memory.values + start),
        signs(eden::signs_of_column(seed_of(operand), (tile.first + start) / eden::kBlock,
                                    column())) {}

  THINWIRE_DEVICE static int column() { return lane_index() % 16; }
  THINWIRE_DEVICE static int row(int i) { return 2 * i + lane_index() / 16; }
  THINWIRE_DEVICE int signed_at(int i, int value) const {
    return (signs >> row(i) & 1) != 0 ? -value : value;
  }
  THINWIRE_DEVICE std::uint16_t& word(int number) const {
    return at<std::uint16_t>(bytes + sizeof(float) + 2 * (16 * number + column()));
  }

  float* shared;
  unsigned signs;
};

THINWIRE_DEVICE void hadamard(int (&y)[kOwn]) {
  THINWIRE_UNROLL
  for (int stride = 1; stride < kWarp; stride *= 2) {
    const bool second = (lane_index() & stride) != 0;
    each([&](int i) {
      y[i] = eden::saturate(from_partner(y[i], stride) + (second ? -y[i] : y[i]));
    });
  }
  THINWIRE_UNROLL
  for (int stride = 1; stride < kOwn; stride *= 2) {
    each([&](int i) {
      if ((i & stride) != 0) return;
      const int first = y[i];
      y[i] = eden::saturate(first + y[i | stride]);
      y[i | stride] = eden::saturate(first - y[i | stride]);
    });
  }
}

THINWIRE_DEVICE float sum_of_squares(const Values& x) {
  float sum = 0;
  each([&](int i) { sum += x[i] * x[i]; });
  return fold<kWarp>(sum);
}

template <int kBits>
THINWIRE_DEVICE void encode_eden(const Tile& tile, const Values& values, const Steps::Operand& to) {
  const EdenBlock block(tile, to);
  if (block.count <= 0) return;
  Values x;
  each([&](int i) { block.shared[block.index() + i] = i < tile.own() ? values[i] : 0; });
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
  std::uint64_t codes = 0;
  if (squares != 0 && is_finite(squares)) {
    const float norm = std::sqrt(squares);
    const float gain = eden::kNorm / norm;
    int y[kOwn];
    each([&](int i) { y[i] = block.signed_at(i, round_to_int(x[i] * gain)); });
    hadamard(y);
    int overlap = 0;
    each([&](int i) {
      const std::uint64_t code = eden::code_of<kBits>(y[i]);
      overlap += eden::size_of(y[i]) * eden::value_of<kBits>(code & ~1U);
      codes |= code << (2 * i * kBits);
    });
    codes <<= block.row(0) * kBits;
    codes |= from_partner(codes, 16);
    scale = eden::scale_for(norm, fold<kWarp>(overlap)) / boost;
  }
  if (lane_index() == 0) at<float>(block.bytes) = scale;
  for (int word = block.row(0); word < kBits; word += 2) block.word(word) = codes >> (16 * word);
}

template <int kBits>
THINWIRE_DEVICE void decode_eden(const Tile& tile, const Steps::Operand& from, Values& x) {
  const EdenBlock block(tile, from);
  if (block.count <= 0) return each([&](int i) { x[i] = 0; });
  std::uint64_t codes = 0;
  for (int word = 0; word < kBits; ++word) codes |= std::uint64_t{block.word(word)} << (16 * word);
  codes >>= block.row(0) * kBits;
  const float scale = at<float>(block.bytes);
  int y[kOwn];
  each([&](int i) { y[i] = eden::value_of<kBits>(codes >> (2 * i * kBits)); });
  hadamard(y);
  each([&](int i) {
    block.shared[kWarp * i + lane_index()] =
        with_own_nan(static_cast<float>(block.signed_at(i, y[i])) * scale);
  });
  sync_warp();
  each([&](int i) { x[i] = block.shared[block.index() + i]; });
  sync_warp();
}

}  // namespace thinwire::gpu
