#pragma once

// A tile as its threads see it, and the formats that have no blocks.

#include <algorithm>
#include <cmath>

#include "codec/formats/half.h"
#include "codec/gpu/kernels.h"
#include "codec/gpu/kernels/threads.h"
#include "codec/tile_math.h"

namespace thinwire::gpu {

inline constexpr int kOwn = 8;

/// A thread's values, which are neighbours. Those past the tile's end mean nothing.
using Values = float[kOwn];

/// Whoever uses any of it leaves it free for the next.
struct TileMemory {
  alignas(16) float values[kTile];
  std::uint16_t chosen[kTile];
  float levels[kTile / 32];
  int spare[kTile / kOwn / kWarp];
};

struct Tile {
  THINWIRE_DEVICE Tile(const Steps::Job& job, std::uint32_t number, bool regular,
                       TileMemory& memory)
      : number(number),
        first(job.first + std::uint64_t{number} * kTile),
        count(regular ? kTile
                      : static_cast<int>(std::min<std::uint64_t>(
                            +kTile, job.count - std::uint64_t{number} * kTile))),
        regular(regular),
        memory(memory) {}

  THINWIRE_DEVICE static int place() { return kOwn * thread_index(); }
  /// How many of this thread's values there are. It may be negative, or above `kOwn`.
  THINWIRE_DEVICE int own() const { return regular ? kOwn : count - place(); }
  THINWIRE_DEVICE std::byte* bytes(const Steps::Operand& operand) const {
    return operand.bytes + std::uint64_t{number} * operand.scheme.tile_bytes;
  }

  std::uint32_t number;  ///< In its job.
  std::uint64_t first;   ///< The number of its first value in the tensor.
  int count;
  bool regular;  ///< Whether it belongs to `RegularSteps`. The compiler knows its value.
  TileMemory& memory;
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
      : Block(tile, operand, Tile::place() >> operand.scheme.log_block) {
    if (tile.regular) count = length;
  }

  THINWIRE_DEVICE int threads() const { return length / kOwn; }
  /// Of this thread's first value in it.
  THINWIRE_DEVICE int index() const { return Tile::place() - start; }

  int length;
  int start;
  int count;  ///< Not positive, past the tile's end.
  std::byte* bytes;
};

/// What a value of at most 4 bytes adds to the checksum of the payload in which it lies. Each
/// `encode` returns the sum of these for what its thread has stored, so no byte is read again.
template <class T>
THINWIRE_DEVICE std::uint64_t checksum_of(T value, const std::byte* place,
                                          const Steps::Operand& payload) {
  const std::size_t offset = place - payload.bytes;
  const std::uint32_t word = std::uint32_t{value} << (sizeof(T) == 4 ? 0 : offset % 4 * 8);
  return std::uint64_t{word} * tile_math::checksum_weight(offset);
}

/// Stores a value in a payload, and returns its `checksum_of`.
template <class T>
THINWIRE_DEVICE std::uint64_t put(T value, std::byte* place, const Steps::Operand& payload) {
  at<T>(place) = value;
  return checksum_of(value, place, payload);
}
THINWIRE_DEVICE std::uint64_t put(float value, std::byte* place, const Steps::Operand& payload) {
  return put(std::bit_cast<std::uint32_t>(value), place, payload);
}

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
      : operand(operand),
        memory(reinterpret_cast<T*>(tile.bytes(operand)) + Tile::place()),
        own(tile.own()),
        whole(tile.regular || (own >= kOwn && reinterpret_cast<std::uintptr_t>(memory) % 16 == 0)) {
  }

  THINWIRE_DEVICE T& operator[](int i) { return pieces[i / kPerPiece].items[i % kPerPiece]; }

  THINWIRE_DEVICE void load() {
    if (whole) {
      THINWIRE_UNROLL
      for (int i = 0; i < kOwn / kPerPiece; ++i)
        pieces[i] = reinterpret_cast<const Piece*>(memory)[i];
      return;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kOwn; ++i) (*this)[i] = i < own ? memory[i] : 0;
  }

  /// Returns what they add to the checksum.
  THINWIRE_DEVICE std::uint64_t store() {
    std::uint64_t checksum = 0;
    if (!whole) {
      THINWIRE_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if (i < own) checksum += put((*this)[i], reinterpret_cast<std::byte*>(memory + i), operand);
      }
      return checksum;
    }
    THINWIRE_UNROLL
    for (int i = 0; i < kOwn / kPerPiece; ++i) reinterpret_cast<Piece*>(memory)[i] = pieces[i];
    THINWIRE_UNROLL
    for (int i = 0; i < kOwn; i += 4 / sizeof(T)) {
      std::uint32_t word = (*this)[i];
      if constexpr (sizeof(T) == 2) word |= std::uint32_t{(*this)[i + 1]} << 16;
      checksum += checksum_of(word, reinterpret_cast<std::byte*>(memory + i), operand);
    }
    return checksum;
  }

  const Steps::Operand& operand;
  T* memory;
  int own;
  bool whole;
  Piece pieces[kOwn / kPerPiece] = {};
};

/// Calls `visit(i)` for each of a thread's values, unrolled, so that they stay in registers.
template <class Visit>
THINWIRE_DEVICE void each(Visit visit) {
  THINWIRE_UNROLL
  for (int i = 0; i < kOwn; ++i) visit(i);
}

THINWIRE_DEVICE void use_own_nans(Values& x) {
  each([&](int i) { x[i] = with_own_nan(x[i]); });
}

/// Whether none of the values is a NaN or larger than `limit`.
THINWIRE_DEVICE bool all_within(const Values& x, float limit) {
  bool within = true;
  each([&](int i) { within &= std::fabs(x[i]) <= limit; });
  return within;
}

THINWIRE_DEVICE void decode_plain(const Tile& tile, const Steps::Operand& from, Values& x) {
  if (from.scheme.family == Family::kFloat32) {
    Items<std::uint32_t> items(tile, from);
    items.load();
    return each([&](int i) { x[i] = std::bit_cast<float>(items[i]); });
  }
  Items<std::uint16_t> words(tile, from);
  words.load();
  const auto kind = static_cast<half::Kind>(from.scheme.variant);
  if (from.scheme.family == Family::kWords || kind == half::Kind::kBFloat16) {
    return each([&](int i) { x[i] = half::from_bfloat16(words[i]); });
  }
  each([&](int i) { x[i] = half_to_float(words[i]); });
  if (!all_within(x, half::kLargestFloat16))
    each([&](int i) { x[i] = half::from_float16(words[i]); });
}

THINWIRE_DEVICE std::uint64_t encode_plain(const Tile& tile, const Values& x,
                                           const Steps::Operand& to) {
  if (to.scheme.family == Family::kFloat32) {
    Items<std::uint32_t> items(tile, to);
    each([&](int i) { items[i] = std::bit_cast<std::uint32_t>(x[i]); });
    return items.store();
  }
  Items<std::uint16_t> words(tile, to);
  const auto kind = static_cast<half::Kind>(to.scheme.variant);
  if (to.scheme.family == Family::kWords) {
    each([&](int i) { words[i] = std::bit_cast<std::uint32_t>(x[i]) >> 16; });
  } else if (kind == half::Kind::kBFloat16) {
    each([&](int i) { words[i] = half::to_bfloat16(x[i]); });
  } else if (all_within(x, half::kLargestFloat16)) {
    each([&](int i) { words[i] = float_to_half(x[i]); });
  } else {
    each([&](int i) { words[i] = half::word_of(kind, x[i]); });
  }
  return words.store();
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
