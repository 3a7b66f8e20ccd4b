#pragma once

// Reads and writes the hivemind library's serialized `Tensor` message. hivemind's six codecs are
// named "none", "fp16", "meanstd16", "uniform8", "quantile8" and "blockwise8" here, and take no
// options.

#include "thinwire/codec/chunked.h"
#include "thinwire/codec/policy.h"

namespace thinwire::hivemind {

/// The properties of a message that a `TensorView` and a codec do not determine.
struct Options {
  bool requires_grad = false;  ///< The message's `requires_grad` field.
  /// Under "none", stores bfloat16 as its own 16 bits, and not as float32 as hivemind does.
  bool raw_bfloat16 = false;
  /// Whether the tensor's last dimension holds the real and imaginary parts of complex numbers.
  /// Only "none" accepts complex numbers.
  bool complex = false;
};

/// A description of the tensor in a message.
struct Info {
  DType dtype = DType::kFloat32;
  Shape shape;  ///< Has a last dimension of 2 if the numbers are complex.
  Codec codec;
  Options options;
};

/// Returns the exact number of bytes that `dumps` writes for a tensor of this dtype and shape.
/// @throws std::invalid_argument if hivemind does not support the codec, the dtype or the shape.
std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec,
                         Options options = {});
/// Serializes a tensor as a hivemind message.
/// @param x The tensor.
/// @param codec One of hivemind's codecs, or a policy that picks one.
/// @param out Receives the bytes. Needs at least `encoded_size` bytes, and must not overlap `x`.
/// @param options The message's other properties.
/// @return The part of `out` that was filled.
/// @throws std::invalid_argument if hivemind does not support the codec, the dtype or the shape, or
///   if `out` is too small or overlaps `x`.
std::span<std::byte> dumps(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                           Options options = {});
/// Serializes a tensor into a new vector. Otherwise as the function above.
std::vector<std::byte> dumps(const TensorView& x, const Policy& codec, Options options = {});

/// Describes the tensor in the message `data`. A message has no checksum, so only its structure is
/// checked.
/// @throws DecodeError if the message is malformed.
Info inspect(std::span<const std::byte> data);
/// Decodes the message `data` into `out`, which must have the message's shape, and either its dtype
/// or a wider floating-point dtype.
/// @throws DecodeError if the message is malformed.
/// @throws std::invalid_argument if `out` has another shape or dtype, is not writable, or overlaps
///   `data`.
void loads(std::span<const std::byte> data, const TensorView& out);

/// Splits a message into chunks for streaming.
/// @param data The output of `dumps`.
/// @param chunk_bytes The bytes of the message's buffer in each chunk. The last may have fewer.
/// @return The chunks, each a message itself. The first chunk also holds the other fields and the
///   number of chunks.
/// @throws std::invalid_argument if `chunk_bytes` is 0 or gives 2^31 chunks or more.
/// @throws DecodeError if the message is malformed.
std::vector<std::vector<std::byte>> split_chunks(std::span<const std::byte> data,
                                                 std::size_t chunk_bytes = kStreamChunkBytes);

/// Reassembles messages from a stream of chunks. Unlike `thinwire::ChunkJoiner`, it cannot detect
/// chunks that are damaged or out of order.
class ChunkJoiner {
 public:
  /// Adds the next chunk.
  /// @return The whole message if `chunk` completes it, and otherwise nothing.
  /// @throws DecodeError if a chunk is missing, surplus or malformed.
  std::optional<std::vector<std::byte>> add(std::span<const std::byte> chunk);
  /// Checks that the stream may end here.
  /// @throws DecodeError if the stream had no chunks, or its last message is incomplete.
  void finish() const;

 private:
  std::vector<std::byte> first_;   ///< The current message's first chunk.
  std::vector<std::byte> buffer_;  ///< The current message's buffer so far.
  std::size_t missing_ = 0;        ///< Chunks that the current message still lacks.
};

}  // namespace thinwire::hivemind
