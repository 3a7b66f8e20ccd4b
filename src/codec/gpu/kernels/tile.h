#pragma once

// How a thread block's threads divide a tile among them, and the kernels for fp32, fp16 and bf16.

#include <algorithm>

#include "codec/formats/half.h"
#include "codec/gpu/kernels.h"
#include "codec/gpu/kernels/threads.h"

namespace thinwire::gpu {

/// The number of values that each thread holds.
inline constexpr int kPerThread = 8;

/// A thread's consecutive values. Those past the end of the tile are unspecified.
using Values = float[kPerThread];

/// The shared memory of a tile. A function that uses a field synchronizes as needed, so that the
/// next function can overwrite it.
struct TileSharedMemory {
  float values[kTileSize];
  std::uint16_t indices[kTileSize];
  float levels[kTileSize / 32];
  int scratch[kTileSize / kPerThread / kWarpSize];
};

/// The up to `kTileSize` values that this thread block processes.
struct Tile {
  std::uint64_t number;  ///< The tile's index in its job.
  std::uint64_t first;   ///< The index of the tile's first value in the tensor.
  int count;
  TileSharedMemory& shared;

  /// The index of this thread's first value in the tile.
  THINWIRE_DEVICE static int thread_start() { return kPerThread * thread_index(); }
  /// The number of values from this thread's first to the end of the tile. It may be negative, or
  /// above `kPerThread`.
  THINWIRE_DEVICE int remaining() const { return count - thread_start(); }
  THINWIRE_DEVICE std::byte* bytes(const StepBatch::Operand& operand) const {
    return operand.bytes + number * operand.scheme.tile_bytes;
  }
};

/// One block of an operand's format within a tile. This is not a CUDA thread block.
struct FormatBlock {
  THINWIRE_DEVICE FormatBlock(const Tile& tile, const StepBatch::Operand& operand, int number)
      : length(1 << operand.scheme.log_block),
        start(number * length),
        count(std::min(length, tile.count - start)),
        bytes(tile.bytes(operand) + number * (operand.scheme.tile_bytes * length / kTileSize)) {}
  /// The block that holds this thread's values.
  THINWIRE_DEVICE FormatBlock(const Tile& tile, const StepBatch::Operand& operand)
      : FormatBlock(tile, operand, Tile::thread_start() >> operand.scheme.log_block) {}

  THINWIRE_DEVICE int threads() const { return length / kPerThread; }
  /// The index of this thread's first value in the block.
  THINWIRE_DEVICE int index() const { return Tile::thread_start() - start; }

  int length;  ///< The number of values in a full block.
  int start;   ///< The index of the block's first value in the tile.
  int count;   ///< The number of values. It is not positive for a block past the tile's end.
  std::byte* bytes;
};

/// Loads and stores a thread's items, 16 bytes at a time if all are present and aligned.
template <class T>
struct ThreadItems {
  struct alignas(16) Vector {
    T items[16 / sizeof(T)];
  };
  static constexpr int kPerVector = 16 / sizeof(T);

  THINWIRE_DEVICE ThreadItems(const Tile& tile, const StepBatch::Operand& operand)
      : data(reinterpret_cast<T*>(tile.bytes(operand)) + Tile::thread_start()),
        remaining(tile.remaining()) {}

  THINWIRE_DEVICE T& operator[](int i) { return vectors[i / kPerVector].items[i % kPerVector]; }
  THINWIRE_DEVICE bool can_vectorize() const {
    return remaining >= kPerThread && reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  }

  THINWIRE_DEVICE void load() {
    if (can_vectorize()) {
      THINWIRE_UNROLL
      for (int i = 0; i < kPerThread / kPerVector; ++i)
        vectors[i] = reinterpret_cast<const Vector*>(data)[i];
      return;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kPerThread; ++i) (*this)[i] = i < remaining ? data[i] : 0;
  }

  THINWIRE_DEVICE void store() {
    if (can_vectorize()) {
      THINWIRE_UNROLL
      for (int i = 0; i < kPerThread / kPerVector; ++i)
        reinterpret_cast<Vector*>(data)[i] = vectors[i];
      return;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      if (i < remaining) data[i] = (*this)[i];
    }
  }

  T* data;  ///< The thread's first item in global memory.
  int remaining;
  Vector vectors[kPerThread / kPerVector] = {};
};

/// Calls `visit(i)` for each of a thread's values. The loop is unrolled, so that the values stay in
/// registers.
template <class Visit>
THINWIRE_DEVICE void for_each_value(Visit visit) {
  THINWIRE_UNROLL
  for (int i = 0; i < kPerThread; ++i) visit(i);
}

THINWIRE_DEVICE void decode_plain(const Tile& tile, const StepBatch::Operand& from, Values& x) {
  if (from.scheme.family == Family::kFloat32) {
    ThreadItems<float> items(tile, from);
    items.load();
    return for_each_value([&](int i) { x[i] = items[i]; });
  }
  ThreadItems<std::uint16_t> words(tile, from);
  words.load();
  const auto kind = static_cast<half::Kind>(from.scheme.variant);
  if (from.scheme.family == Family::kRaw16 || kind == half::Kind::kBFloat16) {
    return for_each_value([&](int i) { x[i] = half::from_bfloat16(words[i]); });
  }
  for_each_value([&](int i) { x[i] = half::from_float16(words[i]); });
}

THINWIRE_DEVICE void encode_plain(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  if (to.scheme.family == Family::kFloat32) {
    ThreadItems<float> items(tile, to);
    for_each_value([&](int i) { items[i] = x[i]; });
    return items.store();
  }
  ThreadItems<std::uint16_t> words(tile, to);
  if (to.scheme.family == Family::kRaw16) {
    for_each_value([&](int i) { words[i] = std::bit_cast<std::uint32_t>(x[i]) >> 16; });
  } else {
    for_each_value([&](int i) {
      words[i] = half::encode_value(static_cast<half::Kind>(to.scheme.variant), x[i]);
    });
  }
  words.store();
}

THINWIRE_DEVICE float round_to(DType precision, float x) {
  if (precision == DType::kFloat16) return half::from_float16(half::to_float16(x));
  return precision == DType::kBFloat16 ? half::from_bfloat16(half::to_bfloat16(x)) : x;
}

/// The largest of the `magnitude_bits` in the format block that holds this thread's values.
THINWIRE_DEVICE std::uint32_t peak_of(const Tile& tile, const FormatBlock& block, const Values& x) {
  std::uint32_t peak = 0;
  for_each_value(
      [&](int i) { peak = std::max(peak, i < tile.remaining() ? magnitude_bits(x[i]) : 0); });
  return reduce_max(static_cast<int>(peak), block.threads(), tile.shared.scratch);
}

}  // namespace thinwire::gpu
