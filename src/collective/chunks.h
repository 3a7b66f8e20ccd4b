#pragma once

// How tensors are cut into messages, and the arithmetic on one message.

#include <vector>

#include "collective/operation.h"

namespace thinwire {

/// A run of one tensor's values that starts on a block boundary.
struct Segment {
  Member* member;
  std::size_t first;
  std::size_t count;
};

/// What one message carries: part of a large tensor, or several small ones. For each segment it
/// holds the seed, if the codec has one, and then the payload, padded to 8 bytes.
using Chunk = std::vector<Segment>;

/// Cuts share number `share` of `shares` of each member into chunks, one at a time. Shares are
/// whole blocks, as even as can be, and a member's do not depend on the other members.
class Cutter {
 public:
  Cutter(std::deque<Member>& members, int share, int shares, std::size_t chunk_bytes)
      : members_(&members), share_(share), shares_(shares), chunk_bytes_(chunk_bytes) {}

  /// Empty after the last one. It lasts until the next call.
  const Chunk& next();
  std::size_t chunks_left() const;

 private:
  std::deque<Member>* members_;
  std::size_t share_;
  std::size_t shares_;
  std::size_t chunk_bytes_;
  std::size_t member_ = 0;
  std::size_t units_cut_ = 0;  // Of that member's share.
  Chunk chunk_;
};

/// Which of a member's two codecs a message is in.
enum class Hop : std::uint8_t { kOut, kBack };

/// What happens to each segment of a chunk. It spells out a `Step`.
struct Recipe {
  /// The codec of the incoming messages, which are added up in order.
  Hop incoming = Hop::kOut;
  /// If set, this rank's own tensor joins the sum at this place.
  std::optional<int> own_place;
  int divisor = 1;
  /// If set, the result is encoded and returned.
  std::optional<Hop> outgoing;
  /// If set, the result, as the peers will see it, goes to this slot of `out`.
  std::optional<int> slot;
};

/// Throws `DecodeError` if a message has the wrong length.
Buffer process(const Chunk& chunk, const Recipe& recipe, std::span<const Buffer> messages,
               const BufferPool& pool);

}  // namespace thinwire
