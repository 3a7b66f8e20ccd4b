#pragma once

// src/codec/hivemind reads and writes tensors as the hivemind library (Ryabinin et al.,
// Learning@home, 2020) serializes them, with no dependency on hivemind or protobuf.
//
// A tensor is one protobuf message of six fields, which this file parses and writes. One field is a
// buffer with the compressed values, whose layout depends on the codec (buffer.h). hivemind.cpp
// maps dtypes and codecs to those fields and validates them. For streaming (chunked.cpp), the
// buffer is split over several messages, and only the first of them has the other fields.

#include <span>
#include <string_view>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire::hivemind {

/// The fields of hivemind's `Tensor` message. `buffer` and `dtype` do not own their memory.
struct Message {
  /// The result points into `data`. Throws `DecodeError` if `data` is malformed.
  static Message parse(std::span<const std::byte> data);

  /// A serialized message is `prefix`, the buffer, and `suffix`. Having the parts separately lets a
  /// caller encode directly into its output.
  static std::vector<std::byte> prefix(std::size_t buffer_size);
  std::vector<std::byte> suffix() const;
  std::vector<std::byte> serialize() const;

  std::span<const std::byte> buffer;
  Shape shape;
  bool requires_grad = false;
  std::string_view dtype;
  std::uint64_t compression = 0;  ///< A `Compression`, not yet validated.
  std::uint64_t chunks = 0;       ///< In the first chunk of a stream, the number of chunks.
};

/// Throws a `DecodeError` about a hivemind tensor.
[[noreturn]] void reject(std::string_view reason);

}  // namespace thinwire::hivemind
