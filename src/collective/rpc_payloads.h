#pragma once

// Encoded tensors as the payloads of RPC messages, for windows, the store and swarms.

#include "thinwire/codec/codec.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

/// Encodes `values` into a new RPC buffer. `codec` must not use error feedback.
Buffer encoded(const TensorView& values, const Codec& codec, std::uint64_t seed = 0);
/// Decodes a peer's payload into `out`. Throws `DecodeError` if the payload is malformed or does
/// not fit `out`. For the latter, `decode` would throw `std::invalid_argument`, which blames the
/// caller.
void decode_into(std::span<const std::byte> data, const TensorView& out);

}  // namespace thinwire
