#include "gossip/locks.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire::gossip {

void Locks::acquire(int peer, int holder, Duration timeout, Outcome outcome) {
  Lock& lock = locks_[peer];
  const std::uint64_t number = next_number_++;
  lock.waiters.push_back({number, holder, std::move(outcome)});
  if (!lock.holder) return grant(lock);
  loop_.post_after(timeout, [weak = weak_from_this(), peer, number, timeout] {
    if (const auto self = weak.lock()) self->time_out(peer, number, timeout);
  });
}

void Locks::release(int peer, int holder) {
  Lock& lock = locks_[peer];
  if (lock.holder != holder) return;
  lock.holder.reset();
  grant(lock);
}

void Locks::abandon(int peer, const std::exception_ptr& loss) {
  Lock& lock = locks_[peer];
  std::erase_if(lock.waiters, [peer](const Waiter& waiter) { return waiter.holder == peer; });
  if (lock.holder == peer) lock.loss = loss;
  release(peer, peer);
}

void Locks::grant(Lock& lock) {
  while (!lock.holder && !lock.waiters.empty()) {
    const Waiter waiter = std::move(lock.waiters.front());
    lock.waiters.pop_front();
    if (!lock.loss) lock.holder = waiter.holder;
    waiter.outcome(std::exchange(lock.loss, nullptr));
  }
}

void Locks::time_out(int peer, std::uint64_t number, Duration timeout) {
  Lock& lock = locks_[peer];
  const auto found =
      std::find_if(lock.waiters.begin(), lock.waiters.end(),
                   [number](const Waiter& waiter) { return waiter.number == number; });
  if (found == lock.waiters.end()) return;
  const Waiter waiter = std::move(*found);
  lock.waiters.erase(found);
  waiter.outcome(std::make_exception_ptr(
      TimeoutError(cat("rank ", waiter.holder, " waited ", describe(timeout), " for a lock of ",
                       place_, ", which rank ", *lock.holder, " holds"))));
}

}  // namespace thinwire::gossip
