#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

// A tensor on a device is coded there, on its stream, for which these calls wait. Its encoded bytes
// may lie on the host or on that device, except for `inspect`.

/// Exactly how many bytes `encode` writes, header included. For "lossless", and for "lowrank"
/// with a warm-up, the most that it may.
std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec);

/// Writes `x` as self-describing bytes, and returns the part of `out` that they fill. Without a
/// `seed` a fresh one is drawn. A codec with `+ef` needs an `Encoder` instead.
std::span<std::byte> encode(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed = {});
std::vector<std::byte> encode(const TensorView& x, const Policy& codec,
                              std::optional<std::uint64_t> seed = {});

/// As `encode`, for the next value of the stream `key`. Calls on one stream must not overlap.
/// Its residual follows the changes of `loss_scale`, the factor by which the values are scaled.
std::span<std::byte> encode_next(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                                 Streams& streams, const std::string& key = "",
                                 float loss_scale = 1);

/// What `codec` comes to for that value. It is "none" wherever the values go as they are.
Codec next_codec(const TensorView& x, const Codec& codec, const Streams& streams,
                 const std::string& key = "");

struct EncodedInfo {
  DType dtype = DType::kFloat32;
  Shape shape;
  Codec codec;
  std::uint64_t seed = 0;
};

/// Checks the header and the length of `data`, and says what it holds. Throws `DecodeError`.
EncodedInfo inspect(std::span<const std::byte> data);

/// `out` has the encoded shape, and the encoded dtype or a floating one that is wider. Damaged data
/// throws `DecodeError` before anything is written.
void decode(std::span<const std::byte> data, const TensorView& out);

/// Encodes the successive values of one tensor, with repeatable random numbers and, if the codec
/// asks for it, error feedback.
class Encoder {
 public:
  explicit Encoder(Policy codec, std::uint64_t seed = 0);
  Encoder(Encoder&&) = default;
  Encoder& operator=(Encoder&&) = default;

  std::span<std::byte> encode(const TensorView& x, std::span<std::byte> out, float loss_scale = 1);
  std::vector<std::byte> encode(const TensorView& x, float loss_scale = 1);

  /// What feedback has yet to send, in row-major order. Empty stands for zeros.
  std::vector<float> residual() const { return streams_.residual(); }

  /// Forgets all calls, and so takes a tensor of any shape again.
  void reset() { streams_ = Streams(streams_.seed()); }
  StateDict state_dict() const { return streams_.state_dict(); }
  void load_state_dict(const StateDict& state) { streams_.load_state_dict(state); }

 private:
  Policy codec_;
  Streams streams_;
};

}  // namespace thinwire
