#pragma once

// What each of hivemind's codecs puts in a message's buffer. They share their arithmetic with our
// formats of the same names, but keep the whole tensor's scales together, apart from its codes.

#include <span>

#include "thinwire/core/tensor.h"

namespace thinwire::hivemind {

/// In the order of their numbers in a message.
enum class Compression : std::uint8_t {
  kNone,
  kMeanStd,
  kFloat16,
  kQuantile,
  kUniform,
  kBlockwise
};

struct Contents {
  Compression compression;
  DType dtype;
  Shape shape;
  bool widened = false;  ///< Under `kNone`, bfloat16 lies there as float32.

  /// With a codebook of 256 entries, where there is one.
  std::size_t buffer_size() const;
};

void write_buffer(const Contents& contents, const TensorView& x, std::byte* buffer);
/// Throws `DecodeError` unless the buffer is safe to read.
void check_buffer(const Contents& contents, std::span<const std::byte> buffer);
void read_buffer(const Contents& contents, std::span<const std::byte> buffer,
                 const TensorView& out);

}  // namespace thinwire::hivemind
