#pragma once

// Thread indices, barriers, warp shuffles and reductions. Every thread of a warp must make the same
// calls, and for `sync_block` every thread of the thread block.

#include <bit>
#include <cstddef>
#include <cstdint>

namespace thinwire::gpu {

inline constexpr int kWarpSize = 32;

#ifdef __CUDACC__

#define THINWIRE_DEVICE __device__ __forceinline__
#define THINWIRE_UNROLL _Pragma("unroll")
#define THINWIRE_UNROLL_BY_4 _Pragma("unroll 4")

THINWIRE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
THINWIRE_DEVICE std::uint32_t block_index() { return blockIdx.x; }
THINWIRE_DEVICE void sync_block() { __syncthreads(); }
THINWIRE_DEVICE void sync_warp() { __syncwarp(); }
THINWIRE_DEVICE std::uint32_t shuffle_xor_word(std::uint32_t word, int lane_mask) {
  return __shfl_xor_sync(~0U, word, lane_mask);
}
THINWIRE_DEVICE void atomic_add(std::uint64_t* sum, std::uint64_t addend) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), addend);
}

#else  // The emulator defines the functions below.

#define THINWIRE_DEVICE inline
#define THINWIRE_UNROLL
#define THINWIRE_UNROLL_BY_4

int thread_index();
std::uint32_t block_index();
void sync_block();
void sync_warp();
std::uint32_t shuffle_xor_word(std::uint32_t word, int lane_mask);
void atomic_add(std::uint64_t* sum, std::uint64_t addend);

#endif

THINWIRE_DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }
THINWIRE_DEVICE int warp_index() { return thread_index() >> 5; }

/// Returns `value` from the lane whose index is this lane's XOR `lane_mask`. `T` has 4 or 8 bytes.
template <class T>
THINWIRE_DEVICE T shuffle_xor(T value, int lane_mask) {
  if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(shuffle_xor_word(std::bit_cast<std::uint32_t>(value), lane_mask));
  } else {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    const std::uint64_t low = shuffle_xor_word(static_cast<std::uint32_t>(bits), lane_mask);
    return std::bit_cast<T>(low | std::uint64_t{shuffle_xor_word(bits >> 32, lane_mask)} << 32);
  }
}

/// Sums over each group of `kLanes` consecutive lanes. It adds the upper half to the lower half
/// repeatedly, which is the order of the CPU's partial sums.
template <int kLanes, class T>
THINWIRE_DEVICE T warp_sum(T value) {
  THINWIRE_UNROLL
  for (int lane_mask = kLanes / 2; lane_mask > 0; lane_mask /= 2)
    value += shuffle_xor(value, lane_mask);
  return value;
}

struct ScanResult {
  int total;   ///< The reduction over the whole group.
  int prefix;  ///< The reduction over the group's threads before this one.
};

/// An exclusive scan with `op` over each group of `threads` consecutive threads, a power of two.
/// `scratch` is shared memory with an entry for each warp.
template <class Op>
THINWIRE_DEVICE ScanResult scan(int value, int threads, int* scratch, int identity, Op op) {
  ScanResult result{value, identity};
  THINWIRE_UNROLL
  for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
    if (lane_mask >= threads) break;
    const int other = shuffle_xor(result.total, lane_mask);
    if ((lane_index() & lane_mask) != 0) result.prefix = op(result.prefix, other);
    result.total = op(result.total, other);
  }
  if (threads <= kWarpSize) return result;

  if (lane_index() == 0) scratch[warp_index()] = result.total;
  sync_block();
  const int first = warp_index() & -(threads / kWarpSize);
  result.total = identity;
  for (int warp = first; warp < first + threads / kWarpSize; ++warp) {
    if (warp == warp_index()) result.prefix = op(result.prefix, result.total);
    result.total = op(result.total, scratch[warp]);
  }
  sync_block();
  return result;
}

THINWIRE_DEVICE int reduce_max(int value, int threads, int* scratch) {
  return scan(value, threads, scratch, INT32_MIN, [](int a, int b) { return a > b ? a : b; }).total;
}

THINWIRE_DEVICE ScanResult scan_sum(int value, int threads, int* scratch) {
  return scan(value, threads, scratch, 0, [](int a, int b) { return a + b; });
}

/// Accesses `bytes` as a `T`. They must be aligned for `T`.
template <class T>
THINWIRE_DEVICE T& at(std::byte* bytes) {
  return *reinterpret_cast<T*>(bytes);
}

}  // namespace thinwire::gpu
