#pragma once

// The kernels of sign, threshold1 and threshold2. codec/formats/signs.h defines the layout.

#include "codec/formats/signs.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

/// The level of this thread's block. Sixteen threads compute each block's partial sums, in the
/// order that `tile_math` defines.
THINWIRE_DEVICE float level_of(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  constexpr int kPartials = 16;
  const auto source = static_cast<signs::LevelSource>(to.scheme.variant);
  if (source == signs::LevelSource::kFixed) return to.scheme.level;
  for_each_value([&](int i) { tile.shared.values[Tile::thread_start() + i] = x[i]; });
  sync_block();
  const int blocks = kTileSize >> to.scheme.log_block;
  for (int first = 0; first < blocks; first += kTileSize / kPerThread / kPartials) {
    const int number = first + thread_index() / kPartials;
    const FormatBlock block(tile, to, number);
    double sum = 0;
    for (int i = thread_index() % kPartials; i < block.count; i += kPartials) {
      const double value = tile.shared.values[block.start + i];
      sum += source == signs::LevelSource::kMean ? std::fabs(value) : value * value;
    }
    sum = warp_sum<kPartials>(sum);
    if (block.count > 0 && thread_index() % kPartials == 0) {
      tile.shared.levels[number] = signs::level_for(source, sum, block.count);
    }
  }
  sync_block();
  return tile.remaining() > 0 ? tile.shared.levels[Tile::thread_start() >> to.scheme.log_block] : 0;
}

/// Each thread writes `kBits` bytes, which are its 8 codes or part of the block's padding.
template <int kBits>
THINWIRE_DEVICE void encode_level(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  const FormatBlock block(tile, to);
  const bool finite = peak_of(tile, block, x) < kInfinityBits;
  const float level = level_of(tile, x, to);
  const int offset = block.index() / kPerThread * kBits;
  if (block.count <= 0 || offset >= static_cast<int>(signs::code_bytes<kBits>(block.count))) return;
  if (offset == 0) at<float>(block.bytes) = finite ? level : +kNaN;
  unsigned codes = 0;
  for_each_value([&](int i) {
    codes = codes << kBits |
            (i < tile.remaining() ? signs::code_of<kBits>(x[i], to.scheme.threshold) : 0);
  });
  for (int i = 0; i < kBits; ++i) {
    at<std::uint8_t>(block.bytes + sizeof(float) + offset + i) = codes >> 8 * (kBits - 1 - i);
  }
}

template <int kBits>
THINWIRE_DEVICE void decode_level(const Tile& tile, const StepBatch::Operand& from, Values& x) {
  if (tile.remaining() <= 0) return for_each_value([&](int i) { x[i] = 0; });
  const FormatBlock block(tile, from);
  std::byte* const bytes = block.bytes + sizeof(float) + block.index() / kPerThread * kBits;
  unsigned codes = 0;
  for (int i = 0; i < kBits; ++i) codes = codes << 8 | at<std::uint8_t>(bytes + i);
  const signs::Levels levels = signs::levels_of(at<float>(block.bytes));
  for_each_value(
      [&](int i) { x[i] = signs::value_of<kBits>(codes >> (kPerThread - 1 - i) * kBits, levels); });
}

}  // namespace thinwire::gpu
