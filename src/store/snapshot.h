#pragma once

// Copy-on-write snapshots, which give a checkpoint a consistent view of a shard.

#include "codec/arrays.h"
#include "store/wire.h"

namespace thinwire::kv {

/// A shard's arrays as they were at one moment, while updates go on. The snapshot shares the
/// arrays' memory, and copies only the rows that change before they have been read.
class ShardSnapshot {
 public:
  ShardSnapshot(Partitioning layout, Range pieces, std::vector<Array> arrays, StateInfo state_info);

  /// Copies rows before they change. `rows` is either one row, or all rows of one piece.
  void preserve(Range rows);
  /// Returns the response to `Opcode::kRead`. Each piece can be taken once.
  Message take(std::size_t piece);
  bool exhausted() const { return unread_.empty(); }

 private:
  using Bytes = std::vector<std::byte>;

  /// The old contents of a piece's overwritten rows. An entry of `rows` is older than `whole`.
  struct Preserved {
    std::optional<Bytes> whole;
    std::map<std::size_t, Bytes> rows;
  };

  std::size_t row_size() const {
    return layout_.row_length * item_size(accumulator_dtype(layout_.dtype));
  }
  /// Copies these rows from each array, one array after another.
  Bytes copy(Range rows) const;

  const Partitioning layout_;
  const std::size_t first_row_;
  const std::vector<Array> arrays_;
  const StateInfo state_info_;
  std::map<std::size_t, Preserved> unread_;  ///< By piece.
};

}  // namespace thinwire::kv
