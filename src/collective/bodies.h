#pragma once

// Encoded tensors as the bodies of messages: for windows, the store and swarms.

#include "thinwire/codec/codec.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

/// `codec` has no feedback.
Buffer encoded(const TensorView& values, const Codec& codec, std::uint64_t seed = 0);
/// As `decode`, but values that do not fit `out` are the sender's fault too: a `DecodeError`.
void decode_into(std::span<const std::byte> data, const TensorView& out);

}  // namespace thinwire
