#pragma once

#include <chrono>
#include <exception>
#include <memory>

namespace thinwire {

using Duration = std::chrono::nanoseconds;

/// The outcome of an asynchronous operation. Once it is done, with or without an error, the
/// library has let go of the operation's tensors.
class Future {
 public:
  bool done() const;
  /// Returns `done()`, after sleeping for at most `limit`.
  bool wait_for(Duration limit) const;
  /// Sleeps until the operation ends, and throws its error if it failed.
  void wait() const;

 private:
  friend class Promise;
  struct State;
  explicit Future(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

class Promise {
 public:
  Promise();
  Future future() const { return Future(state_); }
  /// Only the first call counts.
  void finish(std::exception_ptr error = nullptr) const;

 private:
  std::shared_ptr<Future::State> state_;
};

}  // namespace thinwire
