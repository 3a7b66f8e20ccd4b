#pragma once

// Serializes an exception, so that one rank can report its failure to the others.

#include <exception>

#include "core/bytes.h"

namespace thinwire {

/// A peer had too little memory for a valid request. The peer itself keeps running.
class NoRoomError : public Error {
 public:
  using Error::Error;
};

/// Serializes an error of `rank` for other ranks, so that all of them throw the same type and name
/// the same cause. An error that concerns only `rank` becomes a `PeerLostError` for the others.
void put_error(ByteWriter& writer, const std::exception_ptr& error, int rank);
/// Reads an error that `put_error` wrote.
std::exception_ptr get_error(ByteReader& reader);

}  // namespace thinwire
