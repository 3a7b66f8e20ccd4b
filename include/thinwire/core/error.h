#pragma once

#include <stdexcept>
#include <string>

namespace thinwire {

/// Base of every failure that is not the caller's own mistake. Those are `std::invalid_argument`,
/// thrown before any traffic.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A rank died, froze or left while an operation still needed it.
class PeerLostError : public Error {
 public:
  PeerLostError(int rank, const std::string& message) : Error(message), rank_(rank) {}
  int rank() const { return rank_; }

 private:
  int rank_;
};

/// Every peer is alive, but nothing moved for the length of the timeout.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// Two ranks disagree about an operation or about the job. The message names both sides.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// Bytes from outside are not what they claim to be.
class DecodeError : public Error {
 public:
  using Error::Error;
};

}  // namespace thinwire
