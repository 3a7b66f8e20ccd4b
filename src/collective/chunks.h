#pragma once

// How tensors are cut into messages, and the arithmetic on one message.

#include <vector>

#include "collective/operation.h"

namespace thinwire {

/// The values of a member that go one way together. Blocks are counted from its start.
struct Slice {
  std::size_t count = 0;
  std::size_t in_x = 0;
  std::size_t in_out = 0;
  std::size_t in_residual = 0;  ///< A multiple of `Residual::kBlock`, if the residual has blocks.
  int number = 0;               ///< Gives it random numbers of its own.
};

/// Picks one slice of each member.
using Slicing = std::function<Slice(const Member&)>;

Slice whole(const Member& member);
/// Share number `share` of `shares`: whole blocks, as even as can be.
Slicing share_of(int share, int shares);

/// A run of a slice's values that starts on a block boundary.
struct Segment {
  Member* member;
  Slice slice;
  std::size_t first;
  std::size_t count;
};

/// What one message carries: part of a large tensor, or several small ones. For each segment it
/// holds the seed, if the codec has one, and then the payload, padded to 8 bytes.
using Chunk = std::vector<Segment>;

/// Cuts a slice of each member of a cargo into chunks, one at a time, at the same places for every
/// hop.
class Cutter {
 public:
  Cutter(std::deque<Member>& members, Slicing slicing, std::size_t chunk_bytes,
         Cargo cargo = Cargo::kValues)
      : members_(&members),
        slicing_(std::move(slicing)),
        chunk_bytes_(chunk_bytes),
        cargo_(cargo) {}

  /// Empty after the last one. It lasts until the next call.
  const Chunk& next();
  std::size_t chunks_left() const;

 private:
  std::deque<Member>* members_;
  Slicing slicing_;
  std::size_t chunk_bytes_;
  Cargo cargo_;
  std::size_t member_ = 0;
  std::size_t units_cut_ = 0;  // Of that member's slice.
  Chunk chunk_;
};

/// Which of a member's codecs a message is in.
enum class Hop : std::uint8_t {
  kOut,
  kBack,
  kLocal,
  kKept,  ///< From a rank to itself: exact, and in at least fp32.
};

/// What happens to each segment of a chunk. It spells out a `Step`.
struct Recipe {
  /// The codec of the incoming messages, which are combined in order.
  Hop incoming = Hop::kOut;
  /// If set, the message at this place is `Hop::kKept` instead.
  std::optional<int> kept_place;
  /// If set, this rank's own tensor joins them at this place.
  std::optional<int> own_place;
  Combine combine = Combine::kSum;
  int divisor = 1;
  /// If given, one for each message, in place of the divisor. They are read anew for each chunk.
  std::span<const double> weights;
  /// If set, the result is encoded and returned.
  std::optional<Hop> outgoing;
  /// Whether the result, as the peers will see it, goes to `out`.
  bool store = false;
};

class DeviceBatch;

/// Work on a device joins `batch`, which starts empty and is kept between a leg's chunks. Throws
/// `DecodeError` if a message has the wrong length.
Outcome process(const Chunk& chunk, const Recipe& recipe, std::span<const Buffer> messages,
                const BufferPool& pool, std::shared_ptr<DeviceBatch>& batch);

}  // namespace thinwire
