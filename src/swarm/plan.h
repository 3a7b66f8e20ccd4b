#pragma once

#include "codec/arrays.h"
#include "collective/bodies.h"
#include "thinwire/collective/group.h"
#include "thinwire/swarm/round.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::p2p {

/// No part has more values, so that even as fp64 it fits one frame.
inline constexpr std::size_t kMaxPartValues = std::size_t{1} << 20;

/// The tensors of one call, cut into parts. It is made on the caller's thread, which hears of any
/// mistake.
class Plan {
 public:
  struct Piece {
    EncodedPart place;
    TensorView input;
    TensorView output;
    Codec codec;
    Codec reply_codec;
    std::size_t usual_bytes;
  };

  Plan(const std::vector<Part>& tensors, const RoundOptions& options);

  const std::vector<Piece>& pieces() const { return pieces_; }
  /// All that must be the same on every member, in words.
  const std::string& terms() const { return terms_; }
  bool finite() const { return finite_; }

  Buffer encode(const Piece& piece, Streams& streams, std::uint64_t seed) const;
  /// Throws `DecodeError` unless `apply` can take it.
  static void check_reply(const Piece& piece, const Buffer& reply);
  /// With no reply, the output becomes the input.
  void apply(const Piece& piece, const Buffer& reply, bool is_difference) const;
  /// After every piece has been applied.
  void finish() const;

 private:
  void cut(std::size_t position, const TensorView& input, const TensorView& output, Codec codec,
           const Codec& reply_codec, std::size_t part_bytes);

  std::vector<Piece> pieces_;
  std::vector<std::string> names_;
  std::vector<Array> arrays_;  // Stand-ins for tensors that are no plain arrays.
  std::vector<std::pair<TensorView, TensorView>> deliveries_;
  std::string terms_;
  double alpha_;
  bool finite_ = true;
};

}  // namespace thinwire::p2p
