#pragma once

// What a kernel's threads know and do together. Every thread of a warp, or for `sync_block` of a
// thread block, must make the same calls.

#include <bit>
#include <cstddef>
#include <cstdint>

namespace thinwire::gpu {

inline constexpr int kWarp = 32;

#ifdef __CUDACC__

#define THINWIRE_DEVICE __device__ __forceinline__
#define THINWIRE_UNROLL _Pragma("unroll")
#define THINWIRE_UNROLL_BY_4 _Pragma("unroll 4")

THINWIRE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
THINWIRE_DEVICE std::uint32_t block_index() { return blockIdx.x; }
THINWIRE_DEVICE void sync_block() { __syncthreads(); }
THINWIRE_DEVICE void sync_warp() { __syncwarp(); }
THINWIRE_DEVICE std::uint32_t swap_word(std::uint32_t word, int distance) {
  return __shfl_xor_sync(~0U, word, distance);
}
THINWIRE_DEVICE void atomic_add(std::uint64_t* sum, std::uint64_t addend) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), addend);
}

#else  // The emulator defines them.

#define THINWIRE_DEVICE inline
#define THINWIRE_UNROLL
#define THINWIRE_UNROLL_BY_4

int thread_index();
std::uint32_t block_index();
void sync_block();
void sync_warp();
std::uint32_t swap_word(std::uint32_t word, int distance);
void atomic_add(std::uint64_t* sum, std::uint64_t addend);

#endif

THINWIRE_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
THINWIRE_DEVICE int warp_index() { return thread_index() >> 5; }

/// The value of the lane whose number differs from this one's by the bits of `distance`.
template <class T>
THINWIRE_DEVICE T from_partner(T value, int distance) {
  if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(swap_word(std::bit_cast<std::uint32_t>(value), distance));
  } else {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    const std::uint64_t low = swap_word(static_cast<std::uint32_t>(bits), distance);
    return std::bit_cast<T>(low | std::uint64_t{swap_word(bits >> 32, distance)} << 32);
  }
}

/// The sum over each run of `kLanes` lanes, folded in halves as the CPU folds its partial sums.
template <int kLanes, class T>
THINWIRE_DEVICE T fold(T value) {
  THINWIRE_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) value += from_partner(value, half);
  return value;
}

struct Combined {
  int all;
  int earlier;  ///< Over the threads before this one.
};

/// Combines a value over each run of `threads`, a power of two. `spare` has room for each warp.
template <class Combine>
THINWIRE_DEVICE Combined combine(int value, int threads, int* spare, int neutral, Combine pair) {
  Combined result{value, neutral};
  THINWIRE_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= threads) break;
    const int other = from_partner(result.all, distance);
    if ((lane_index() & distance) != 0) result.earlier = pair(result.earlier, other);
    result.all = pair(result.all, other);
  }
  if (threads <= kWarp) return result;

  if (lane_index() == 0) spare[warp_index()] = result.all;
  sync_block();
  const int first = warp_index() & -(threads / kWarp);
  result.all = neutral;
  for (int warp = first; warp < first + threads / kWarp; ++warp) {
    if (warp == warp_index()) result.earlier = pair(result.earlier, result.all);
    result.all = pair(result.all, spare[warp]);
  }
  sync_block();
  return result;
}

THINWIRE_DEVICE int largest(int value, int threads, int* spare) {
  return combine(value, threads, spare, INT32_MIN, [](int a, int b) { return a > b ? a : b; }).all;
}

THINWIRE_DEVICE Combined added(int value, int threads, int* spare) {
  return combine(value, threads, spare, 0, [](int a, int b) { return a + b; });
}

/// Memory that is known to be aligned for `T`.
template <class T>
THINWIRE_DEVICE T& at(std::byte* bytes) {
  return *reinterpret_cast<T*>(bytes);
}

}  // namespace thinwire::gpu
