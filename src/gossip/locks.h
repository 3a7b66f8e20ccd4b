#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "thinwire/core/event_loop.h"

namespace thinwire::gossip {

/// The locks that one rank keeps for a window: one for each peer, which that peer or the rank
/// itself may hold. They are granted in the order of asking. All calls happen on the event loop.
class Locks : public std::enable_shared_from_this<Locks> {
 public:
  /// With null, the lock is held.
  using Outcome = std::function<void(const std::exception_ptr& error)>;

  Locks(EventLoop& loop, std::string place) : loop_(loop), place_(std::move(place)) {}

  void acquire(int peer, int holder, Duration timeout, Outcome outcome);
  void release(int peer, int holder);
  /// The peer has gone. If it held its lock, whoever wants that next gets `loss`.
  void abandon(int peer, const std::exception_ptr& loss);

 private:
  struct Waiter {
    std::uint64_t number;
    int holder;
    Outcome outcome;
  };
  struct Lock {
    std::optional<int> holder;
    std::deque<Waiter> waiters;
    std::exception_ptr loss;
  };

  void grant(Lock& lock);
  void time_out(int peer, std::uint64_t number, Duration timeout);

  EventLoop& loop_;
  std::string place_;  // For messages.
  std::map<int, Lock> locks_;
  std::uint64_t next_number_ = 0;
};

}  // namespace thinwire::gossip
