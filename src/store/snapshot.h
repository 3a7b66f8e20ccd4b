#pragma once

#include "codec/arrays.h"
#include "store/wire.h"

namespace thinwire::kv {

/// A shard's arrays as they were at one moment, while updates go on. It shares their memory, and
/// copies only the rows that change before they have been read.
class ShardSnapshot {
 public:
  ShardSnapshot(Cuts cuts, Range pieces, std::vector<Array> arrays, Saved saved);

  /// Call it before changing one row, or all rows of one piece.
  void preserve(Range rows);
  /// The answer to `Verb::kRead`. Each piece can be taken once.
  Message take(std::size_t piece);
  bool exhausted() const { return unread_.empty(); }

 private:
  using Bytes = std::vector<std::byte>;

  /// What has been overwritten of a piece. A preserved row is older than `whole`.
  struct Preserved {
    std::optional<Bytes> whole;
    std::map<std::size_t, Bytes> rows;
  };

  std::size_t row_size() const { return cuts_.row_length * item_size(wide(cuts_.dtype)); }
  /// These rows of each array in turn.
  Bytes copy(Range rows) const;

  const Cuts cuts_;
  const std::size_t first_row_;
  const std::vector<Array> arrays_;
  const Saved saved_;
  std::map<std::size_t, Preserved> unread_;
};

}  // namespace thinwire::kv
