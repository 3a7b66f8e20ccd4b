#pragma once

#include "codec/formats/signs.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

/// That of this thread's block. Sixteen threads take its partial sums, as `tile_math` defines them.
THINWIRE_DEVICE float level_of(const Tile& tile, const Values& x, const Steps::Operand& to) {
  constexpr int kPartials = 16;
  const auto scale = static_cast<signs::Scale>(to.scheme.variant);
  if (scale == signs::Scale::kFixed) return to.scheme.level;
  each([&](int i) { tile.memory.values[Tile::place() + i] = x[i]; });
  sync_block();
  const int blocks = kTile >> to.scheme.log_block;
  for (int first = 0; first < blocks; first += kTile / kOwn / kPartials) {
    const int number = first + thread_index() / kPartials;
    const Block block(tile, to, number);
    double sum = 0;
    for (int i = thread_index() % kPartials; i < block.count; i += kPartials) {
      const double value = tile.memory.values[block.start + i];
      sum += scale == signs::Scale::kMean ? std::fabs(value) : value * value;
    }
    sum = fold<kPartials>(sum);
    if (block.count > 0 && thread_index() % kPartials == 0) {
      tile.memory.levels[number] = signs::level_for(scale, sum, block.count);
    }
  }
  sync_block();
  return tile.own() > 0 ? tile.memory.levels[Tile::place() >> to.scheme.log_block] : 0;
}

/// A thread's codes are `kBits` bytes, or part of the padding.
template <int kBits>
THINWIRE_DEVICE void encode_level(const Tile& tile, const Values& x, const Steps::Operand& to) {
  const Block block(tile, to);
  const bool finite = peak_of(tile, block, x) < kInfinityBits;
  const float level = level_of(tile, x, to);
  const int place = block.index() / kOwn * kBits;
  if (block.count <= 0 || place >= static_cast<int>(signs::code_bytes<kBits>(block.count))) return;
  if (place == 0) at<float>(block.bytes) = finite ? level : +kNaN;
  unsigned codes = 0;
  each([&](int i) {
    codes =
        codes << kBits | (i < tile.own() ? signs::code_of<kBits>(x[i], to.scheme.threshold) : 0);
  });
  for (int i = 0; i < kBits; ++i) {
    at<std::uint8_t>(block.bytes + sizeof(float) + place + i) = codes >> 8 * (kBits - 1 - i);
  }
}

template <int kBits>
THINWIRE_DEVICE void decode_level(const Tile& tile, const Steps::Operand& from, Values& x) {
  if (tile.own() <= 0) return each([&](int i) { x[i] = 0; });
  const Block block(tile, from);
  std::byte* const own = block.bytes + sizeof(float) + block.index() / kOwn * kBits;
  unsigned codes = 0;
  for (int i = 0; i < kBits; ++i) codes = codes << 8 | at<std::uint8_t>(own + i);
  const signs::Levels levels = signs::levels_of(at<float>(block.bytes));
  each([&](int i) { x[i] = signs::value_of<kBits>(codes >> (kOwn - 1 - i) * kBits, levels); });
}

}  // namespace thinwire::gpu
