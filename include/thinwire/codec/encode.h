#pragma once

// Encodes tensors as self-describing bytes, and decodes them.
//
// A tensor on a CUDA device is encoded and decoded there, on the tensor's CUDA stream, and these
// calls wait for that stream. The encoded bytes may be on the host or on the same device, except
// that `inspect` needs them on the host.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

/// Returns the exact number of bytes, including the header, that `encode` writes for a tensor of
/// this dtype and shape. For "lossless", and for "lowrank" with a warm-up, returns an upper bound.
/// @throws std::invalid_argument if the shape is invalid or does not suit the codec.
std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec);

/// Encodes a tensor.
/// @param x The tensor.
/// @param codec A codec, or a policy that picks one.
/// @param out Receives the bytes. Needs at least `encoded_size` bytes, and must not overlap `x`.
/// @param seed The seed of the codec's random numbers. By default a fresh seed is drawn.
/// @return The part of `out` that was filled.
/// @throws std::invalid_argument if `out` is too small or overlaps `x`, or if the codec has `+ef`,
///   which needs an `Encoder`.
std::span<std::byte> encode(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed = {});
/// Encodes a tensor into a new vector. Otherwise as the function above.
std::vector<std::byte> encode(const TensorView& x, const Policy& codec,
                              std::optional<std::uint64_t> seed = {});

/// Encodes the next value of a stream, with error feedback if the codec has it. A stream here is
/// the successive values of one tensor (see `Streams`), not a CUDA stream. Calls on one stream must
/// not overlap. `x`, `codec` and `out` are as for `encode`.
/// @param streams Holds the stream's state, which this call advances.
/// @param key The name of the stream.
/// @param loss_scale The factor by which the values are scaled. The residual is rescaled when this
///   factor changes.
/// @return The part of `out` that was filled.
/// @throws std::invalid_argument if `out` is too small or overlaps `x`, if `loss_scale` is not
///   positive and finite, or if the stream's state is for a tensor of another size.
std::span<std::byte> encode_next(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                                 Streams& streams, const std::string& key = "",
                                 float loss_scale = 1);

/// Returns the codec that `encode_next` would actually use for `x` as the next value of the stream
/// `key`. The result is "none" whenever the values would be sent unchanged, such as in a warm-up.
/// @throws std::invalid_argument under "lowrank", if `x` does not fit the columns or the stream's
///   state.
Codec next_codec(const TensorView& x, const Codec& codec, const Streams& streams,
                 const std::string& key = "");

/// The contents of an encoded tensor's header.
struct EncodedInfo {
  DType dtype = DType::kFloat32;  ///< The dtype of the original tensor.
  Shape shape;
  Codec codec;  ///< The format, without the sender's error feedback options.
  /// The seed that decoding uses, or 0 if the codec is not randomized.
  std::uint64_t seed = 0;
};

/// Returns the header of the encoded tensor `data`. Does not verify the payload's checksum.
/// @throws DecodeError if the header or the length of `data` is invalid.
EncodedInfo inspect(std::span<const std::byte> data);

/// Decodes a tensor.
/// @param data The output of `encode`.
/// @param out Receives the values. Must have the encoded shape, and either the encoded dtype or a
///   wider floating-point dtype.
/// @throws DecodeError if `data` is damaged. Nothing has been written in that case.
/// @throws std::invalid_argument if `out` has another shape or dtype, is not writable, or overlaps
///   `data`.
void decode(std::span<const std::byte> data, const TensorView& out);

/// Encodes the successive values of one tensor, with repeatable random numbers and, if the codec
/// has it, error feedback.
class Encoder {
 public:
  /// `codec` is a codec or a policy. `seed` determines the random numbers of every call.
  explicit Encoder(Policy codec, std::uint64_t seed = 0);
  Encoder(Encoder&&) = default;
  Encoder& operator=(Encoder&&) = default;

  /// Encodes the tensor's next value into `out`, and returns the part of `out` that was filled. The
  /// arguments and errors are those of `encode_next`.
  std::span<std::byte> encode(const TensorView& x, std::span<std::byte> out, float loss_scale = 1);
  /// Encodes the tensor's next value into a new vector. Otherwise as the method above.
  std::vector<std::byte> encode(const TensorView& x, float loss_scale = 1);

  /// Returns the error feedback residual in row-major order. An empty vector means all zeros.
  std::vector<float> residual() const { return streams_.residual(); }
  /// Replaces the residual. Throws as `Streams::set_residual` does.
  void set_residual(const TensorView& values) { streams_.set_residual(values); }

  /// Forgets all calls, after which the encoder accepts a tensor of any shape again.
  void reset() { streams_ = Streams(streams_.seed()); }
  /// Returns the seed, the count of calls and the residual, for a checkpoint.
  StateDict state_dict() const { return streams_.state_dict(); }
  /// Restores the result of `state_dict`. Throws as `Streams::load_state_dict` does.
  void load_state_dict(const StateDict& state) { streams_.load_state_dict(state); }

 private:
  Policy codec_;
  Streams streams_;
};

}  // namespace thinwire
