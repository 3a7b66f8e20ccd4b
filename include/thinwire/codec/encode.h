#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "thinwire/codec/codec.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

/// Exactly how many bytes `encode` writes, header included.
std::size_t encoded_size(DType dtype, const Shape& shape, const Codec& codec);

/// Writes `x` as self-describing bytes, and returns the part of `out` that they fill. Without a
/// `seed` a fresh one is drawn. A codec with feedback needs an `Encoder` instead.
std::span<std::byte> encode(const TensorView& x, const Codec& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed = {});
std::vector<std::byte> encode(const TensorView& x, const Codec& codec,
                              std::optional<std::uint64_t> seed = {});

struct EncodedInfo {
  DType dtype = DType::kFloat32;
  Shape shape;
  Codec codec;
  std::uint64_t seed = 0;
};

/// Checks the header and the length of `data`, and says what it holds. Throws `DecodeError`.
EncodedInfo inspect(std::span<const std::byte> data);

/// `out` has the encoded shape, and the encoded dtype or a floating one that is wider.
void decode(std::span<const std::byte> data, const TensorView& out);

/// Encodes the successive values of one tensor, with repeatable random numbers and, if the codec
/// asks for it, error feedback.
class Encoder {
 public:
  explicit Encoder(Codec codec, std::uint64_t seed = 0);
  Encoder(Encoder&&) = default;
  Encoder& operator=(Encoder&&) = default;

  const Codec& codec() const { return codec_; }
  std::span<std::byte> encode(const TensorView& x, std::span<std::byte> out);
  std::vector<std::byte> encode(const TensorView& x);

  StateDict state_dict() const { return streams_.state_dict(); }
  void load_state_dict(const StateDict& state) { streams_.load_state_dict(state); }

 private:
  Codec codec_;
  Streams streams_;
};

}  // namespace thinwire
