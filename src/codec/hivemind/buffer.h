#pragma once

// The layout of a message's buffer under each of hivemind's codecs. These codecs share their
// arithmetic with Thinwire's formats of the same names. But they store all of a tensor's scales
// together, and not next to each block's codes.

#include <span>

#include "thinwire/core/tensor.h"

namespace thinwire::hivemind {

/// hivemind's codecs. The numeric values are those of a message's `compression` field.
enum class Compression : std::uint8_t {
  kNone,
  kMeanStd,
  kFloat16,
  kQuantile,
  kUniform,
  kBlockwise
};

/// Describes the tensor in a buffer, and so determines the buffer's layout.
struct BufferSpec {
  Compression compression;
  DType dtype;
  Shape shape;
  bool widened = false;  ///< Under `kNone`: whether bfloat16 values are stored as float32.

  /// Returns the size in bytes, assuming that any codebook has all 256 entries.
  std::size_t buffer_size() const;
};

/// Encodes the host tensor `x` into `spec.buffer_size()` bytes.
void write_buffer(const BufferSpec& spec, const TensorView& x, std::byte* buffer);
/// Throws `DecodeError` unless the buffer is safe to read.
void check_buffer(const BufferSpec& spec, std::span<const std::byte> buffer);
/// Decodes a buffer that has passed `check_buffer` into the host tensor `out`.
void read_buffer(const BufferSpec& spec, std::span<const std::byte> buffer, const TensorView& out);

}  // namespace thinwire::hivemind
