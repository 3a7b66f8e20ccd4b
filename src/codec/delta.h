#pragma once

// Delta coding of a tensor that is sent again and again. The sender and the receiver keep the same
// reference, and a message is the encoded difference between the tensor and that reference. Both
// add the decoded difference to their reference, so the next message repairs what the codec lost.

#include <optional>
#include <span>

#include "codec/arrays.h"
#include "thinwire/codec/codec.h"

namespace thinwire {

/// The state of one end of a delta-coded stream. The sender encodes, and the receiver applies.
struct DeltaCoder {
  Array reference;  ///< The sum of the decoded differences, in fp32 or fp64. At first zeros.
  std::uint64_t count = 0;  ///< The number of those differences, and so the index of the next one.

  /// Encodes `values - reference` into `out`, and advances the reference as the receiver will.
  /// `codec` must have no feedback, and `scratch` must have the reference's dtype, shape and
  /// device. Returns the part of `out` that was filled. If the new reference would not be finite,
  /// returns nothing and changes nothing: the caller then sends the values outside the stream.
  std::optional<std::span<std::byte>> encode(const Summand& values, const Codec& codec,
                                             std::uint64_t seed, const TensorView& scratch,
                                             std::span<std::byte> out);

  /// Adds the decoded message that the sender made when its count was `index`. Index 0 restarts the
  /// stream. Returns false, and changes nothing, if any other message arrives out of order.
  [[nodiscard]] bool apply(std::uint64_t index, const TensorView& difference);
};

}  // namespace thinwire
