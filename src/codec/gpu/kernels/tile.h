#pragma once

// A tile as its threads see it, and the formats that have no blocks.

#include <algorithm>

#include "codec/formats/half.h"
#include "codec/gpu/kernels.h"
#include "codec/gpu/kernels/threads.h"

namespace thinwire::gpu {

inline constexpr int kOwn = 8;

/// A thread's values, which are neighbours. Those past the tile's end mean nothing.
using Values = float[kOwn];

/// Whoever uses any of it leaves it free for the next.
struct TileMemory {
  float values[kTile];
  std::uint16_t chosen[kTile];
  float levels[kTile / 32];
  int spare[kTile / kOwn / kWarp];
};

struct Tile {
  std::uint64_t number;  ///< In its job.
  std::uint64_t first;   ///< The number of its first value in the tensor.
  int count;
  TileMemory& memory;

  THINWIRE_DEVICE static int place() { return kOwn * thread_index(); }
  /// How many of this thread's values there are. It may be negative, or above `kOwn`.
  THINWIRE_DEVICE int own() const { return count - place(); }
  THINWIRE_DEVICE std::byte* bytes(const Steps::Operand& operand) const {
    return operand.bytes + number * operand.scheme.tile_bytes;
  }
};

/// One of a tile's blocks, under some format.
struct Block {
  THINWIRE_DEVICE Block(const Tile& tile, const Steps::Operand& operand, int number)
      : length(1 << operand.scheme.log_block),
        start(number * length),
        count(std::min(length, tile.count - start)),
        bytes(tile.bytes(operand) + number * (operand.scheme.tile_bytes * length / kTile)) {}
  /// That of this thread's values.
  THINWIRE_DEVICE Block(const Tile& tile, const Steps::Operand& operand)
      : Block(tile, operand, Tile::place() >> operand.scheme.log_block) {}

  THINWIRE_DEVICE int threads() const { return length / kOwn; }
  /// Of this thread's first value in it.
  THINWIRE_DEVICE int index() const { return Tile::place() - start; }

  int length;
  int start;
  int count;  ///< Not positive, past the tile's end.
  std::byte* bytes;
};

/// A GPU's NaN is not the CPU's.
THINWIRE_DEVICE float with_own_nan(float x) {
  return x != x ? +kNaN : x;
}  // NOLINT(misc-redundant-expression)

/// A thread's items, which move 16 bytes at a time where they are aligned.
template <class T>
struct Items {
  struct alignas(16) Piece {
    T items[16 / sizeof(T)];
  };
  static constexpr int kPerPiece = 16 / sizeof(T);

  THINWIRE_DEVICE Items(const Tile& tile, const Steps::Operand& operand)
      : memory(reinterpret_cast<T*>(tile.bytes(operand)) + Tile::place()), own(tile.own()) {}

  THINWIRE_DEVICE T& operator[](int i) { return pieces[i / kPerPiece].items[i % kPerPiece]; }
  THINWIRE_DEVICE bool whole() const {
    return own >= kOwn && reinterpret_cast<std::uintptr_t>(memory) % 16 == 0;
  }

  THINWIRE_DEVICE void load() {
    if (whole()) {
      THINWIRE_UNROLL
      for (int i = 0; i < kOwn / kPerPiece; ++i)
        pieces[i] = reinterpret_cast<const Piece*>(memory)[i];
      return;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kOwn; ++i) (*this)[i] = i < own ? memory[i] : 0;
  }

  THINWIRE_DEVICE void store() {
    if (whole()) {
      THINWIRE_UNROLL
      for (int i = 0; i < kOwn / kPerPiece; ++i) reinterpret_cast<Piece*>(memory)[i] = pieces[i];
      return;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (i < own) memory[i] = (*this)[i];
    }
  }

  T* memory;
  int own;
  Piece pieces[kOwn / kPerPiece] = {};
};

/// Calls `visit(i)` for each of a thread's values, unrolled, so that they stay in registers.
template <class Visit>
THINWIRE_DEVICE void each(Visit visit) {
  THINWIRE_UNROLL
  for (int i = 0; i < kOwn; ++i) visit(i);
}

THINWIRE_DEVICE void decode_plain(const Tile& tile, const Steps::Operand& from, Values& x) {
  if (from.scheme.family == Family::kFloat32) {
    Items<float> items(tile, from);
    items.load();
    return each([&](int i) { x[i] = items[i]; });
  }
  Items<std::uint16_t> words(tile, from);
  words.load();
  const auto kind = static_cast<half::Kind>(from.scheme.variant);
  if (from.scheme.family == Family::kWords || kind == half::Kind::kBFloat16) {
    return each([&](int i) { x[i] = half::from_bfloat16(words[i]); });
  }
  each([&](int i) { x[i] = half::from_float16(words[i]); });
}

THINWIRE_DEVICE void encode_plain(const Tile& tile, const Values& x, const Steps::Operand& to) {
  if (to.scheme.family == Family::kFloat32) {
    Items<float> items(tile, to);
    each([&](int i) { items[i] = x[i]; });
    return items.store();
  }
  Items<std::uint16_t> words(tile, to);
  if (to.scheme.family == Family::kWords) {
    each([&](int i) { words[i] = std::bit_cast<std::uint32_t>(x[i]) >> 16; });
  } else {
    each(
        [&](int i) { words[i] = half::word_of(static_cast<half::Kind>(to.scheme.variant), x[i]); });
  }
  words.store();
}

THINWIRE_DEVICE float rounded(DType precision, float x) {
  if (precision == DType::kFloat16) return half::from_float16(half::to_float16(x));
  return precision == DType::kBFloat16 ? half::from_bfloat16(half::to_bfloat16(x)) : x;
}

/// The largest of the `magnitude_bits` in this thread's block.
THINWIRE_DEVICE std::uint32_t peak_of(const Tile& tile, const Block& block, const Values& x) {
  std::uint32_t peak = 0;
  each([&](int i) { peak = std::max(peak, i < tile.own() ? magnitude_bits(x[i]) : 0); });
  return largest(static_cast<int>(peak), block.threads(), tile.memory.spare);
}

}  // namespace thinwire::gpu
