#pragma once

#include "codec/delta.h"
#include "codec/step.h"
#include "store/snapshot.h"

namespace thinwire::kv {

/// One message of a push, checked.
struct Gradient {
  Form form = Form::kSpoilt;
  Buffer bytes;
  bool needs_optimizer = false;
  Codec codec;
  Operand piece;  ///< It refers to those two.
  std::vector<std::int64_t> rows;
  const std::byte* values = nullptr;  ///< Of those rows, in the shard's dtype.
  std::optional<Array> decoded;       ///< Where either lies, if not in `bytes`.
};

/// One server's share of a value, in at least fp32, with its optimizer's state.
class Shard {
 public:
  Shard(Cuts cuts, Range sections);

  const Cuts& cuts() const { return cuts_; }
  Range pieces() const { return pieces_; }
  Range rows() const { return rows_; }
  /// Each of those below takes a piece that has passed this.
  std::size_t checked(std::uint64_t piece) const;

  Gradient read_gradient(const PushTag& tag, const Buffer& body) const;
  /// Counts a step.
  Update begin_update(Rule rule);
  /// By the sum of the gradients, in order. A sum that overflows saturates.
  void update_piece(const Update& update, std::size_t piece,
                    std::span<const Gradient* const> parts);
  void update_rows(const Update& update, std::span<const Gradient* const> parts);

  Message pull_piece(int worker, const PullTag& tag, const Codec& codec);
  Message pull_rows(const std::vector<std::int64_t>& rows, const Codec& codec, std::uint64_t seed);
  void set_copy(int worker, const PullTag& tag, const Buffer& body);

  void fill(std::size_t piece, std::uint64_t seed, double deviation);
  void write(std::size_t piece, const Saved& saved, Contents contents, const Buffer& body);

  /// A worker, and the snapshot's number among that worker's.
  using SnapshotId = std::pair<int, std::uint64_t>;
  void take_snapshot(SnapshotId id, Contents contents);
  Message read(SnapshotId id, std::size_t piece);
  void drop_snapshot(SnapshotId id) { snapshots_.erase(id); }
  void drop_snapshots_of(int worker);

 private:
  /// The server's end of one worker's lossy pulls of a piece.
  struct Copy {
    DeltaCoder coder;
    bool outdated = false;  ///< Whether the piece has been overwritten since the last pull.
  };

  DType dtype() const { return arrays_[0].view().dtype(); }
  std::size_t row_size() const { return cuts_.row_length * item_size(dtype()); }
  Array zeros(std::size_t row_count) const { return {dtype(), cuts_.shape_of(row_count), {}}; }
  TensorView piece_of(const Array& array, std::size_t piece) const;
  TensorView scratch(std::size_t piece, DType dtype) const;
  void apply(const Update& update, const std::byte* gradient, Range some_rows);
  void fetch_row(std::int64_t row, std::size_t arrays) const;
  void keep_states(Kind kind, std::size_t count);
  void preserve(Range some_rows);

  const Cuts cuts_;
  const Range sections_;
  const Range pieces_;
  const Range rows_;
  std::vector<Array> arrays_;  // The values, and then their state.
  Kind kind_ = Kind::kReplace;
  std::uint64_t steps_ = 0;

  std::map<SnapshotId, ShardSnapshot> snapshots_;
  std::map<std::pair<std::size_t, int>, Copy> copies_;  // By piece and worker.
  // In sync mode all workers want a piece at the same moment.
  std::optional<std::pair<std::size_t, Buffer>> last_pulled_;
};

}  // namespace thinwire::kv
