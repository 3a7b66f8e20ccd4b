#pragma once

// Splits encoded tensors into chunks and joins them again, for a transport that limits the size of
// a message.

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace thinwire {

/// The default number of payload bytes in a chunk.
inline constexpr std::size_t kStreamChunkBytes = 65536;

/// Splits an encoded tensor into chunks.
/// @param data The output of `encode`.
/// @param chunk_bytes The payload bytes in each chunk. The last chunk may have fewer, and the first
///   chunk also holds the header.
/// @return Slices of `data`, in order. Nothing is copied.
/// @throws std::invalid_argument if `chunk_bytes` is 0.
/// @throws DecodeError if the header or the length of `data` is invalid.
std::vector<std::span<const std::byte>> split_chunks(std::span<const std::byte> data,
                                                     std::size_t chunk_bytes = kStreamChunkBytes);

/// Reassembles one or more encoded tensors from a stream of chunks.
class ChunkJoiner {
 public:
  /// Adds the next chunk.
  /// @return The encoded tensor if `chunk` completes it, and otherwise nothing.
  /// @throws DecodeError if a chunk is missing, surplus, damaged or out of order. Some of these
  ///   faults show only at the tensor's last chunk.
  std::optional<std::vector<std::byte>> add(std::span<const std::byte> chunk);
  /// Checks that the stream may end here.
  /// @throws DecodeError if the stream had no chunks, or its last tensor is incomplete.
  void finish() const;

 private:
  std::vector<std::byte> bytes_;  ///< The current tensor's chunks so far.
  std::size_t missing_ = 0;       ///< Payload bytes that the current tensor still lacks.
  bool begun_ = false;            ///< Whether any chunk has arrived.
};

}  // namespace thinwire
