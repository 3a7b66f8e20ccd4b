#pragma once

// Codecs that a program defines for itself. Only a codec's name is sent, so every process that
// encodes or decodes with the codec must register it.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace thinwire {

/// Turns one block of fp32 values into bytes and back.
///
/// The library cuts tensors into blocks, and itself handles blocks that are all zeros or hold a NaN
/// or an infinity. It calls the methods from several threads and in any order, so they must keep no
/// state. An exception fails the operation with a `CodecError`.
class CustomCodec {
 public:
  /// The default length of a block, and the largest that the option `block` may ask for.
  static constexpr std::size_t kMaxBlockLength = std::size_t{1} << 16;

  virtual ~CustomCodec() = default;

  /// Returns the exact number of bytes that a block of `count` values takes.
  virtual std::size_t encoded_size(std::size_t count) const = 0;
  /// Fills `out`, which has `encoded_size(values.size())` bytes. `seed` differs for each block,
  /// call and rank.
  virtual void encode(std::span<const float> values, std::uint64_t seed,
                      std::span<std::byte> out) const = 0;
  /// Fills `out` from the bytes that `encode` wrote with the same `seed`. The result must be the
  /// same on every rank, and any bytes at all must be safe to decode.
  virtual void decode(std::span<const std::byte> data, std::uint64_t seed,
                      std::span<float> out) const = 0;
};

/// Makes `name` usable wherever a codec string is, also as "NAME:block=N" and "NAME+ef".
///
/// Registering a name again replaces its codec for the strings that are parsed afterwards.
/// @param name Up to 32 lowercase letters, digits and underscores, of which the first is a letter.
/// @param codec The codec, which is kept until the process ends.
/// @throws std::invalid_argument if the name is malformed or is that of a built-in codec, or if a
///   block would take more than 4096 bytes plus 8 for each value.
void register_codec(const std::string& name, std::shared_ptr<const CustomCodec> codec);

}  // namespace thinwire
