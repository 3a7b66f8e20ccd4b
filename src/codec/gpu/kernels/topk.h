#pragma once

// The topk kernels. All threads take part in the selection. One thread per format block then writes
// or reads the few values that are kept.

#include "codec/formats/topk_layout.h"
#include "codec/gpu/kernels/tile.h"

namespace thinwire::gpu {

THINWIRE_DEVICE topk::Scheme topk_scheme(const Scheme& scheme) {
  return {scheme.threshold, std::size_t{1} << scheme.log_block, scheme.bits};
}

/// Does the work of `topk::select`. It leaves the selected indices and values in shared memory, at
/// the start of each format block's part.
THINWIRE_DEVICE void select_largest(const Tile& tile, const Values& x,
                                    const StepBatch::Operand& to) {
  const FormatBlock block(tile, to);
  const int k =
      block.count > 0 ? static_cast<int>(topk::Layout(topk_scheme(to.scheme), block.count).k) : 0;
  int magnitudes[kPerThread];
  for_each_value([&](int i) {
    magnitudes[i] = i < tile.remaining() ? static_cast<int>(magnitude_bits(x[i])) : -1;
  });
  const auto count_at_least = [&](int limit) {
    int count = 0;
    for_each_value([&](int i) { count += magnitudes[i] >= limit; });
    return count;
  };

  int threshold = 0;  // The k-th largest magnitude, built bit by bit.
  for (int bit = 1 << 30; bit > 0; bit >>= 1) {
    if (scan_sum(count_at_least(threshold | bit), block.threads(), tile.shared.scratch).total >= k)
      threshold |= bit;
  }
  int thread_ties = 0;
  for_each_value([&](int i) { thread_ties += magnitudes[i] == threshold; });
  const ScanResult above =
      scan_sum(count_at_least(threshold) - thread_ties, block.threads(), tile.shared.scratch);
  int ties_left =
      k - above.total - scan_sum(thread_ties, block.threads(), tile.shared.scratch).prefix;
  int next = block.start + k - std::max(ties_left, 0) - (above.total - above.prefix);
  for_each_value([&](int i) {
    if (magnitudes[i] < threshold || (magnitudes[i] == threshold && ties_left-- <= 0)) return;
    tile.shared.indices[next] = block.index() + i;
    tile.shared.values[next++] = x[i];
  });
}

THINWIRE_DEVICE void encode_topk(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  select_largest(tile, x, to);
  sync_block();
  if (const FormatBlock block(tile, to, thread_index()); block.count > 0) {
    topk::write_block(topk_scheme(to.scheme), block.count, tile.shared.indices + block.start,
                      tile.shared.values + block.start, block.bytes);
  }
  sync_block();
}

/// Positions that were not kept get `fill`. When `x` will be added to a sum, the caller passes -0,
/// because adding -0 changes no bits.
THINWIRE_DEVICE void decode_topk(const Tile& tile, const StepBatch::Operand& from, float fill,
                                 Values& x) {
  for_each_value([&](int i) { tile.shared.values[Tile::thread_start() + i] = fill; });
  sync_block();
  if (const FormatBlock block(tile, from, thread_index()); block.count > 0) {
    const std::span out(tile.shared.values + block.start, block.count);
    topk::read_block(topk_scheme(from.scheme), block.bytes, out, Write::kSet);
  }
  sync_block();
  for_each_value([&](int i) { x[i] = tile.shared.values[Tile::thread_start() + i]; });
  sync_warp();
}

}  // namespace thinwire::gpu
