#pragma once

// How a value is split into pieces, and which server holds which pieces.

#include "thinwire/store/store.h"

namespace thinwire::kv {

/// The layout of a value. A *piece* is the run of whole rows that one message carries, and a
/// *section* is a run of pieces. A shard is a run of sections. Codecs work on pieces or on
/// sections, and neither depends on the number of servers, so no result does.
struct Partitioning {
  /// The most values in a piece, unless one row is longer. A server's sum of a piece then stays in
  /// the cache. The checkpoint format depends on this number.
  static constexpr std::size_t kPieceValues = std::size_t{1} << 16;
  static constexpr std::size_t kMaxSections = 64;

  Partitioning(DType dtype, Shape shape);

  Range rows_of(Range piece_range) const;
  Range pieces_of(Range section_range) const;
  /// The shape of that many rows: a matrix, or a vector if each row is one value.
  Shape shape_of(std::size_t row_count) const;
  /// Views some rows of a contiguous array whose first row is row `origin` of the value.
  TensorView view(const TensorView& array, Range row_range, std::size_t origin = 0) const;
  TensorView piece(const TensorView& array, std::size_t index, std::size_t origin = 0) const {
    return view(array, rows_of({index, 1}), origin);
  }
  /// An upper bound, in bytes, on the payload of any message about that many rows.
  std::size_t max_payload_size(std::size_t row_count) const;
  std::string describe() const { return thinwire::describe(dtype, shape); }

  DType dtype;
  Shape shape;
  std::size_t rows;
  std::size_t row_length;  ///< In values.
  std::size_t rows_per_piece;
  std::size_t pieces;
  std::size_t sections;
};

/// The part of a value that one server holds, in each of the three units.
struct ShardRange {
  int server;
  Range sections;
  Range pieces;
  Range rows;
};

/// Assigns a key's shards to servers, starting from a hash of the key. Returns them in row order.
std::vector<ShardRange> place_shards(const std::string& key, const Partitioning& layout,
                                     const StoreOptions& options);

/// Calls `visit(shard, piece)` for all pieces, round-robin over the servers to keep all links busy.
template <class Visit>
void for_each_piece(const std::vector<ShardRange>& shards, Visit visit) {
  bool visited = true;
  for (std::size_t offset = 0; std::exchange(visited, false); ++offset) {
    for (const ShardRange& shard : shards) {
      if (offset >= shard.pieces.count) continue;
      visit(shard, shard.pieces.first + offset);
      visited = true;
    }
  }
}

/// The indices into the ascending `rows` of the rows that lie in `range`.
Range indices_in(std::span<const std::int64_t> rows, Range range);

}  // namespace thinwire::kv
