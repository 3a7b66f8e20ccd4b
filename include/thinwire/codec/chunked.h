#pragma once

// Encoded tensors in pieces, for a channel that limits the size of a message.

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace thinwire {

inline constexpr std::size_t kStreamChunkBytes = 65536;

/// Slices of what `encode` made, each with `chunk_bytes` of the payload or the rest of it. The
/// first has the header too.
std::vector<std::span<const std::byte>> split_chunks(std::span<const std::byte> data,
                                                     std::size_t chunk_bytes = kStreamChunkBytes);

/// Puts the tensors of a stream together again. A chunk that is missing, surplus, damaged or out of
/// order throws `DecodeError`.
class ChunkJoiner {
 public:
  /// Returns a tensor's bytes with its last chunk.
  std::optional<std::vector<std::byte>> add(std::span<const std::byte> chunk);
  /// Checks that the stream may end here.
  void finish() const;

 private:
  std::vector<std::byte> bytes_;
  std::size_t missing_ = 0;
  bool begun_ = false;
};

}  // namespace thinwire
