#pragma once

// All threads choose the values. One for each block then writes or reads the few that are kept.

#include "codec/formats/topk_layout.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

THINWIRE_DEVICE topk::Scheme topk_scheme(const Scheme& scheme) {
  return {scheme.threshold, std::size_t{1} << scheme.log_block, scheme.bits};
}

/// As `topk::select`. It leaves positions and values at the start of each block's shared memory.
THINWIRE_DEVICE void choose_largest(const Tile& tile, const Values& x, const Steps::Operand& to) {
  const Block block(tile, to);
  const int k =
      block.count > 0 ? static_cast<int>(topk::Layout(topk_scheme(to.scheme), block.count).k) : 0;
  int sizes[kOwn];
  each([&](int i) { sizes[i] = i < tile.own() ? static_cast<int>(magnitude_bits(x[i])) : -1; });
  const auto count_from = [&](int least) {
    int count = 0;
    each([&](int i) { count += sizes[i] >= least; });
    return count;
  };

  int bar = 0;  // The k-th largest, bit by bit.
  for (int bit = 1 << 30; bit > 0; bit >>= 1) {
    if (added(count_from(bar | bit), block.threads(), tile.memory.spare).all >= k) bar |= bit;
  }
  int own_ties = 0;
  each([&](int i) { own_ties += sizes[i] == bar; });
  const Combined above = added(count_from(bar) - own_ties, block.threads(), tile.memory.spare);
  int ties_left = k - above.all - added(own_ties, block.threads(), tile.memory.spare).earlier;
  int next = block.start + k - std::max(ties_left, 0) - (above.all - above.earlier);
  each([&](int i) {
    if (sizes[i] < bar || (sizes[i] == bar && ties_left-- <= 0)) return;
    tile.memory.chosen[next] = block.index() + i;
    tile.memory.values[next++] = x[i];
  });
}

THINWIRE_DEVICE void encode_topk(const Tile& tile, const Values& x, const Steps::Operand& to) {
  choose_largest(tile, x, to);
  sync_block();
  if (const Block block(tile, to, thread_index()); block.count > 0) {
    topk::write_block(topk_scheme(to.scheme), block.count, tile.memory.chosen + block.start,
                      tile.memory.values + block.start, block.bytes);
  }
  sync_block();
}

/// What is not kept is `absent`: -0 in a sum, where it then changes nothing at all.
THINWIRE_DEVICE void decode_topk(const Tile& tile, const Steps::Operand& from, float absent,
                                 Values& x) {
  each([&](int i) { tile.memory.values[Tile::place() + i] = absent; });
  sync_block();
  if (const Block block(tile, from, thread_index()); block.count > 0) {
    const std::span out(tile.memory.values + block.start, block.count);
    topk::read_block(topk_scheme(from.scheme), block.bytes, out, Write::kSet);
  }
  sync_block();
  each([&](int i) { x[i] = tile.memory.values[Tile::place() + i]; });
  sync_warp();
}

}  // namespace thinwire::gpu
