#pragma once

// `tile_math::checksum` on a device.

#include <algorithm>

#include "codec/gpu/kernels.h"
#include "codec/gpu/kernels/threads.h"
#include "codec/tile_math.h"

namespace thinwire::gpu {

/// This thread's share of what a payload's bytes from `first`, a multiple of 4, to `end` add to its
/// checksum.
template <int kThreads>
THINWIRE_DEVICE std::uint64_t read_checksum(const std::byte* payload, std::uint64_t first,
                                            std::uint64_t end) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = first + 4 * thread_index(); i < end; i += 4 * kThreads) {
    std::uint64_t word = i + 4 <= end ? *reinterpret_cast<const std::uint32_t*>(payload + i) : 0;
    for (std::uint64_t j = i; i + 4 > end && j < end; ++j)
      word |= static_cast<std::uint64_t>(payload[j]) << 8 * (j - i);
    sum += word * tile_math::checksum_weight(i);
  }
  return sum;
}

template <int kThreads>
struct ChecksumMemory {
  std::uint64_t warp_sums[kThreads / kWarp];
};

/// Adds the shares of all threads of the thread block to `total`.
template <int kThreads>
THINWIRE_DEVICE void add_to_checksum(std::uint64_t share, std::uint64_t* total,
                                     ChecksumMemory<kThreads>& memory) {
  share = fold<kWarp>(share);
  if (lane_index() == 0) memory.warp_sums[warp_index()] = share;
  sync_block();
  if (thread_index() != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) share += memory.warp_sums[warp];
  atomic_add(total, share);
}

THINWIRE_DEVICE void run(const Checksum& job, ChecksumMemory<Checksum::kThreads>& memory) {
  constexpr int kStride = 4 * Checksum::kThreads;
  const std::uint64_t first = block_index() * Checksum::kBytes;
  std::uint64_t share = 0;
  if (first + Checksum::kBytes <= job.size) {
    THINWIRE_UNROLL  // So that all of a thread's loads are in flight at once.
        for (std::size_t done = 0; done < Checksum::kBytes; done += kStride) {
      const std::uint64_t i = first + 4 * thread_index() + done;
      const std::uint64_t word = *reinterpret_cast<const std::uint32_t*>(job.bytes + i);
      share += word * tile_math::checksum_weight(i);
    }
  } else {
    share = read_checksum<Checksum::kThreads>(job.bytes, first, job.size);
  }
  add_to_checksum(share, job.sum, memory);
}

}  // namespace thinwire::gpu
