#include "collective/rpc_payloads.h"

#include "core/text.h"
#include "thinwire/codec/encode.h"
#include "thinwire/core/error.h"
#include "transport/rpc_service.h"

namespace thinwire {

Buffer encoded(const TensorView& values, const Codec& codec, std::uint64_t seed) {
  const Buffer room = RpcService::allocate(encoded_size(values.dtype(), values.shape(), codec));
  return room.first(encode(values, codec, {room.data(), room.size()}, seed).size());
}

void decode_into(std::span<const std::byte> data, const TensorView& out) {
  try {
    decode(data, out);
  } catch (const std::invalid_argument& error) {
    throw DecodeError(cat("the values do not fit: ", error.what()));
  }
}

}  // namespace thinwire
