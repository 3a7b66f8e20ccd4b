#pragma once

// The state that codecs keep between calls, such as error feedback residuals.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire {

/// Codec state in a form that can be saved in a checkpoint.
struct StateDict {
  std::uint64_t seed = 0;  ///< The seed of all streams' random numbers.
  /// Each stream's serialized state, by key. The bytes include a format version.
  std::map<std::string, std::vector<std::byte>> streams;
};

/// The state that codecs keep between calls. A *stream* is the successive values of one tensor, and
/// is named by a key. Its state is a count of completed calls, which determines the next random
/// numbers, and under error feedback a residual. "lowrank" also keeps its last factor. A stream
/// advances only when an operation succeeds.
///
/// Copies share the same state, and any thread may use them.
class Streams {
 public:
  /// A snapshot of all streams, to which `rewind` can return. Taking a mark copies no residual.
  class Mark {
   public:
    /// Returns the state as it was when the mark was taken.
    StateDict state_dict() const;

   private:
    Mark() = default;
    friend class Streams;
    struct Saved;
    std::shared_ptr<const Saved> saved_;
  };

  /// Creates a state in which no stream has had a call.
  /// @param seed The seed of all streams' random numbers.
  /// @param rank The rank that owns the state. Another rank's residuals cannot be loaded.
  /// @param size The size of the owner's group. Residuals from another size cannot be loaded.
  explicit Streams(std::uint64_t seed = 0, int rank = 0, int size = 1);

  /// Returns the seed of all streams' random numbers.
  std::uint64_t seed() const;
  /// Returns whether this state was created for this rank and group size.
  bool belongs_to(int rank, int size) const;

  /// Returns the state after the last completed call.
  StateDict state_dict() const { return mark().state_dict(); }
  /// Replaces all state, or throws and changes nothing.
  /// @param state A result of `state_dict`.
  /// @param residuals If false, loads only the seed and the counts of calls, which suit any rank of
  ///   any group.
  /// @throws DecodeError if the state is malformed.
  /// @throws std::invalid_argument if a residual belongs to another rank or group size, or if an
  ///   operation is in flight.
  void load_state_dict(const StateDict& state, bool residuals = true);

  /// Returns the residual of the stream `key` in row-major order. An empty vector means all zeros.
  std::vector<float> residual(const std::string& key = "") const;
  /// Replaces the residual of the stream `key`, which the stream's next call adds to its values.
  /// @param values Floating-point values, of any shape and on any device, under the loss scale of
  ///   the stream's last call. No values mean all zeros.
  /// @throws std::invalid_argument if a value is not finite or not floating-point, if the stream's
  ///   residual has another length, or if an operation is in flight on the stream.
  void set_residual(const TensorView& values, const std::string& key = "");

  /// Counts a call on the stream `key` that another rank makes in this rank's place, so that all
  /// ranks keep the same counts.
  void skip(const std::string& key);

  /// Takes a snapshot, so that several operations can be undone together, such as when one gradient
  /// of a training step overflows.
  Mark mark() const;
  /// Restores all streams to their state at `mark`.
  /// @throws std::invalid_argument if an operation is in flight.
  void rewind(const Mark& mark);
  /// Restores only the streams in `keys`, such as those whose last result was discarded.
  /// @throws std::invalid_argument if an operation is in flight on any stream.
  void rewind_keys(const Mark& mark, const std::vector<std::string>& keys);

 private:
  friend class StreamCall;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace thinwire
