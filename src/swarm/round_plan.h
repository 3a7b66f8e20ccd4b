#pragma once

// How the tensors of an averaging round are split into parts, encoded and updated.

#include "codec/arrays.h"
#include "collective/rpc_payloads.h"
#include "thinwire/collective/group.h"
#include "thinwire/swarm/round.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::p2p {

/// The most values in one part, so that even an fp64 part fits in one frame.
inline constexpr std::size_t kMaxPartValues = std::size_t{1} << 20;

/// The tensors of one call, split into parts. A plan is built on the caller's thread, so that
/// invalid arguments throw there.
class RoundPlan {
 public:
  /// A slice of one tensor, which is sent and reduced as a unit.
  struct TensorPart {
    EncodedPart location;
    TensorView input;
    TensorView output;
    Codec codec;
    Codec reply_codec;
    std::size_t expected_bytes;  ///< An estimate of the encoded size.
  };

  RoundPlan(const std::vector<Part>& tensors, const RoundOptions& options);

  const std::vector<TensorPart>& parts() const { return parts_; }
  /// A readable description of everything that must be the same on all members.
  const std::string& schema() const { return schema_; }
  /// Whether all input values are finite.
  bool finite() const { return finite_; }

  /// Encodes a part's input. A stateful codec reads and updates `streams`.
  Buffer encode(const TensorPart& part, Streams& streams, std::uint64_t seed) const;
  /// Decodes a part's `payload` and drops the values. Throws `CodecError` if a custom codec fails.
  static void decode_as_trial(const TensorPart& part, const Buffer& payload);
  /// Throws `DecodeError` or `CodecError` unless `apply` can decode `reply`.
  static void check_reply(const TensorPart& part, const Buffer& reply);
  /// Writes a part's output from the reducer's reply. An empty reply copies the input to the
  /// output.
  void apply(const TensorPart& part, const Buffer& reply, bool is_difference) const;
  /// Copies the results back to non-contiguous tensors. Call it after every part has been applied.
  void finish() const;

 private:
  void split(std::size_t position, const TensorView& input, const TensorView& output, Codec codec,
             const Codec& reply_codec, std::size_t part_bytes);

  std::vector<TensorPart> parts_;
  std::vector<std::string> names_;  ///< By tensor. These name the codec state.
  std::vector<Array> contiguous_copies_;
  /// Each non-contiguous output, and the copy that stands in for it.
  std::vector<std::pair<TensorView, TensorView>> write_backs_;
  std::string schema_;
  double alpha_;
  bool finite_ = true;
};

}  // namespace thinwire::p2p
