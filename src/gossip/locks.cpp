#include "gossip/locks.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire::gossip {

void Locks::acquire(int peer, int holder, Duration timeout, Callback callback) {
  Lock& lock = locks_[peer];
  const std::uint64_t id = next_id_++;
  lock.waiters.push_back({id, holder, std::move(callback)});
  if (!lock.holder) return grant(lock);
  loop_.post_after(timeout, [weak = weak_from_this(), peer, id, timeout] {
    if (const auto self = weak.lock()) self->time_out(peer, id, timeout);
  });
}

void Locks::release(int peer, int holder) {
  Lock& lock = locks_[peer];
  if (lock.holder != holder) return;
  lock.holder.reset();
  grant(lock);
}

void Locks::on_peer_lost(int peer, const std::exception_ptr& loss) {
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
    waiter.callback(std::exchange(lock.loss, nullptr));
  }
}

void Locks::time_out(int peer, std::uint64_t id, Duration timeout) {
  Lock& lock = locks_[peer];
  const auto found = std::find_if(lock.waiters.begin(), lock.waiters.end(),
                                  [id](const Waiter& waiter) { return waiter.id == id; });
  if (found == lock.waiters.end()) return;
  const Waiter waiter = std::move(*found);
  lock.waiters.erase(found);
  waiter.callback(std::make_exception_ptr(
      TimeoutError(cat("rank ", waiter.holder, " waited ", describe(timeout), " for a lock of ",
                       description_, ", which rank ", *lock.holder, " holds"))));
}

}  // namespace thinwire::gossip
