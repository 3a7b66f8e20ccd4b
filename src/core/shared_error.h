#pragma once

#include <exception>

#include "core/bytes.h"

namespace thinwire {

/// A request that was sound, and that a peer has no memory for. The peer itself goes on.
class NoRoomError : public Error {
 public:
  using Error::Error;
};

/// Writes an error for other ranks, so that all raise the same type and name the same cause. One
/// that concerns only `rank` becomes, for them, the loss of that rank.
void put_error(ByteWriter& writer, const std::exception_ptr& error, int rank);
std::exception_ptr get_error(ByteReader& reader);

}  // namespace thinwire
