#pragma once

// The header of an encoded tensor. docs/formats.md has the layout.

#include "core/bytes.h"
#include "thinwire/codec/encode.h"

namespace thinwire {

struct Envelope {
  /// Reads and checks the header alone.
  static Envelope read(ByteReader& reader);
  /// The same, and checks that the rest of `data` is a payload that is safe to decode.
  static Envelope open(std::span<const std::byte> data);

  /// Checks the payload, which ends `data`, against its checksum.
  void verify(std::span<const std::byte> data) const;
  /// The size depends on `info` alone.
  std::vector<std::byte> header() const;

  EncodedInfo info;
  std::uint64_t payload_size = 0;
  std::uint64_t payload_checksum = 0;
};

/// The caller's side of decoding `data`, which holds a tensor of `dtype` and `shape`.
void check_decoded(const TensorView& out, DType dtype, const Shape& shape,
                   std::span<const std::byte> data);
/// The caller's side of encoding `x` into `size` bytes. Returns those bytes of `out`.
std::span<std::byte> room_for(const TensorView& x, const Codec& codec, std::size_t size,
                              std::span<std::byte> out);

}  // namespace thinwire
