#pragma once

// The header of an encoded tensor, and the argument checks that all encoders and decoders share.
// docs/formats.md has the layout.

#include "codec/step.h"
#include "core/bytes.h"
#include "thinwire/codec/encode.h"

namespace thinwire {

/// The parsed header of an encoded tensor. The methods throw `DecodeError` for invalid data.
struct Envelope {
  /// Reads and validates only the header.
  static Envelope read(ByteReader& reader);
  /// Reads the header, and checks that the rest of `data` is a payload that is safe to decode.
  static Envelope open(std::span<const std::byte> data);

  /// Checks the payload, which is the end of `data`, against its checksum.
  void verify(std::span<const std::byte> data) const;
  /// Returns the payload of `data` as the input of a step. The codec must not be "lowrank". It, or
  /// a copy of it, must outlive the operand.
  Operand operand(std::span<const std::byte> data) const;
  /// Serializes the header. Its size depends only on `info`.
  std::vector<std::byte> header() const;

  EncodedInfo info;
  std::uint64_t payload_size = 0;
  std::uint64_t payload_checksum = 0;
};

/// Throws `std::invalid_argument` unless `out` can receive the tensor of `dtype` and `shape` that
/// `data` holds.
void check_decode_output(const TensorView& out, DType dtype, const Shape& shape,
                         std::span<const std::byte> data);
/// Returns the first `size` bytes of `out`, to encode `x` into. Throws `std::invalid_argument` if
/// `out` is too small or those bytes overlap `x`.
std::span<std::byte> checked_encode_output(const TensorView& x, const Codec& codec,
                                           std::size_t size, std::span<std::byte> out);

}  // namespace thinwire
