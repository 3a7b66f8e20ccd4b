#pragma once

// The exceptions that the library throws.

#include <stdexcept>
#include <string>

namespace thinwire {

/// The base class of every failure that is not the caller's own mistake. A caller's mistake throws
/// `std::invalid_argument` instead, before anything is sent.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A rank died, froze or left while an operation still needed it.
class PeerLostError : public Error {
 public:
  /// `rank` is the rank that was lost, and `message` is the text of `what()`.
  PeerLostError(int rank, const std::string& message) : Error(message), rank_(rank) {}
  /// Returns the rank that was lost.
  int rank() const { return rank_; }

 private:
  int rank_;
};

/// Every peer is alive, but the operation made no progress for the length of the timeout.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// Two ranks disagree about an operation or about the job. The message names both sides.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// Bytes from a peer, a file or the caller are damaged, truncated or in another format.
class DecodeError : public Error {
 public:
  using Error::Error;
};

/// A `CustomCodec` threw an exception. The message names the codec and quotes the exception.
class CodecError : public Error {
 public:
  using Error::Error;
};

}  // namespace thinwire
