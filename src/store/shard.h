#pragma once

// A server's part of a value, and the arithmetic of pushes and pulls on it. A piece is the run of
// rows that one message carries, and a section is a run of pieces (placement.h).

#include "codec/delta.h"
#include "codec/step.h"
#include "store/snapshot.h"

namespace thinwire::kv {

/// One message of a push, parsed and validated.
struct Gradient {
  GradientForm form = GradientForm::kNonFinite;
  Buffer bytes;  ///< The payload.
  bool needs_optimizer = false;
  Codec codec;
  Operand piece;                      ///< A dense piece. It refers to `bytes` and `codec`.
  std::vector<std::int64_t> rows;     ///< The row numbers of a sparse gradient.
  const std::byte* values = nullptr;  ///< The values of those rows, in the shard's dtype.
  /// Holds the data of `piece` or `values`, if that is not in `bytes`.
  std::optional<Array> decoded;
};

/// One server's part of a value, with its optimizer state. 16-bit floats are stored in fp32.
class Shard {
 public:
  Shard(Partitioning layout, Range sections);

  const Partitioning& layout() const { return layout_; }
  Range pieces() const { return pieces_; }
  Range rows() const { return rows_; }
  /// Throws `DecodeError` unless the shard has the piece. The methods below take checked pieces.
  std::size_t checked_piece(std::uint64_t piece) const;

  Gradient read_gradient(const PushHeader& header, const Buffer& payload) const;
  /// Counts an optimizer step, allocates any missing state, and returns the step's parameters.
  Update begin_update(UpdateRule rule);
  /// Updates a piece by the sum of the gradients, added in order. A sum that overflows saturates.
  void update_piece(const Update& update, std::size_t piece,
                    std::span<const Gradient* const> parts);
  /// The same for sparse gradients. Only the rows that they contain are updated.
  void update_rows(const Update& update, std::span<const Gradient* const> parts);

  /// Encodes a piece. A lossy codec encodes the delta from the worker's previous lossy pull.
  Message pull_piece(int worker, const PullHeader& header, const Codec& codec);
  Message pull_rows(const std::vector<std::int64_t>& rows, const Codec& codec, std::uint64_t seed);
  /// Sets the worker's delta encoder to the reference that came with its pull.
  void reset_delta_encoder(int worker, const PullHeader& header, const Buffer& payload);

  /// Fills a piece with normally distributed values.
  void fill(std::size_t piece, std::uint64_t seed, double deviation);
  /// Overwrites the arrays of a piece that `contents` selects.
  void write(std::size_t piece, const StateInfo& state_info, Contents contents,
             const Buffer& payload);

  /// A worker, and the snapshot's number among that worker's snapshots.
  using SnapshotId = std::pair<int, std::uint64_t>;
  void take_snapshot(SnapshotId id, Contents contents);
  /// Returns one piece of a snapshot. Reading the last piece frees the snapshot.
  Message read(SnapshotId id, std::size_t piece);
  void drop_snapshot(SnapshotId id) { snapshots_.erase(id); }
  void drop_snapshots_of(int worker);

 private:
  /// The server's end of one worker's lossy pulls of one piece.
  struct DeltaEncoder {
    DeltaCoder coder;
    bool outdated = false;  ///< Whether the piece has been overwritten since the last pull.
  };

  DType dtype() const { return arrays_[0].view().dtype(); }
  std::size_t row_size() const { return layout_.row_length * item_size(dtype()); }
  Array zeros(std::size_t row_count) const { return {dtype(), layout_.shape_of(row_count), {}}; }
  TensorView piece_of(const Array& array, std::size_t piece) const;
  TensorView scratch(std::size_t piece, DType dtype) const;
  void apply(const Update& update, const std::byte* gradient, Range row_range);
  void prefetch_row(std::int64_t row, std::size_t arrays) const;
  /// Discards the state of any other kind of optimizer, and adds state arrays up to `count`.
  void prepare_state(OptimizerKind kind, std::size_t count);
  /// Lets the snapshots copy rows that are about to change.
  void preserve(Range row_range);

  const Partitioning layout_;
  const Range sections_;
  const Range pieces_;
  const Range rows_;
  std::vector<Array> arrays_;  // The values, and then the optimizer's state.
  OptimizerKind kind_ = OptimizerKind::kReplace;
  std::uint64_t steps_ = 0;

  std::map<SnapshotId, ShardSnapshot> snapshots_;
  std::map<std::pair<std::size_t, int>, DeltaEncoder> delta_encoders_;  // By piece and worker.
  // The piece and payload of the last raw pull. In sync mode all workers pull a piece at once.
  std::optional<std::pair<std::size_t, Buffer>> last_pulled_;
};

}  // namespace thinwire::kv
