#pragma once

#include "thinwire/store/store.h"

namespace thinwire::kv {

/// How a value is cut up. A *piece* is the whole rows that one message carries, and a *section* is
/// a run of pieces. Codecs work on one or the other, and neither depends on the servers. So no
/// result does.
struct Cuts {
  /// Few enough that a server's sum of a piece stays in the cache. Checkpoints depend on it.
  static constexpr std::size_t kPieceValues = std::size_t{1} << 16;
  static constexpr std::size_t kMostSections = 64;

  Cuts(DType dtype, Shape shape);

  Range rows_of(Range some_pieces) const;
  Range pieces_of(Range some_sections) const;
  Shape shape_of(std::size_t row_count) const;
  /// Some rows of a plain array whose first row is number `origin`.
  TensorView view(const TensorView& array, Range some_rows, std::size_t origin = 0) const;
  TensorView piece(const TensorView& array, std::size_t number, std::size_t origin = 0) const {
    return view(array, rows_of({number, 1}), origin);
  }
  /// More than any message about so many rows takes.
  std::size_t largest_body(std::size_t row_count) const;
  std::string describe() const { return thinwire::describe(dtype, shape); }

  DType dtype;
  Shape shape;
  std::size_t rows;
  std::size_t row_length;
  std::size_t rows_per_piece;
  std::size_t pieces;
  std::size_t sections;
};

/// What one server holds of a value.
struct Share {
  int server;
  Range sections;
  Range pieces;
  Range rows;
};

/// In the order of their rows.
std::vector<Share> shares_of(const std::string& key, const Cuts& cuts, const StoreOptions& options);

/// Calls `visit(share, piece)` for all pieces, taking the servers in turn so that all links work.
template <class Visit>
void for_each_piece(const std::vector<Share>& shares, Visit visit) {
  bool any = true;
  for (std::size_t offset = 0; std::exchange(any, false); ++offset) {
    for (const Share& share : shares) {
      if (offset >= share.pieces.count) continue;
      visit(share, share.pieces.first + offset);
      any = true;
    }
  }
}

/// The places, among ascending `rows`, of those that lie in `range`.
Range places_in(std::span<const std::int64_t> rows, Range range);

}  // namespace thinwire::kv
