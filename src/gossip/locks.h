#pragma once

// The mutexes of a window.

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "thinwire/core/event_loop.h"

namespace thinwire::gossip {

/// The locks that one rank owns for a window: one for each peer, which that peer or the rank itself
/// may hold. Requests are granted in the order of arrival. All calls happen on the event loop.
class Locks : public std::enable_shared_from_this<Locks> {
 public:
  /// Called with null once the lock is held, or else with the error.
  using Callback = std::function<void(const std::exception_ptr& error)>;

  Locks(EventLoop& loop, std::string description)
      : loop_(loop), description_(std::move(description)) {}

  /// Requests the lock for `peer` on behalf of rank `holder`.
  void acquire(int peer, int holder, Duration timeout, Callback callback);
  /// Does nothing unless `holder` holds the lock.
  void release(int peer, int holder);
  /// Handles a peer that has disconnected. If the peer held its lock, the next request for that
  /// lock fails with `loss`.
  void on_peer_lost(int peer, const std::exception_ptr& loss);

 private:
  struct Waiter {
    std::uint64_t id;
    int holder;
    Callback callback;
  };
  struct Lock {
    std::optional<int> holder;
    std::deque<Waiter> waiters;
    std::exception_ptr loss;  ///< For the next waiter, if the holder was lost.
  };

  void grant(Lock& lock);
  void time_out(int peer, std::uint64_t id, Duration timeout);

  EventLoop& loop_;
  std::string description_;  // Names the window and the rank in error messages.
  std::map<int, Lock> locks_;
  std::uint64_t next_id_ = 0;
};

}  // namespace thinwire::gossip
