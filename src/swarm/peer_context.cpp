#include "swarm/peer_context.h"

#include <algorithm>

#include "core/sha256.h"

namespace thinwire::p2p {

Id id_of_key(std::string_view key) { return load<Id>(Sha256::of(bytes_of(key)).data()); }

Id id_of_peer(std::uint64_t seed) { return id_of_key(cat("peer ", seed)); }

Id distance(const Id& a, const Id& b) {
  Id result;
  std::ranges::transform(a, b, result.begin(), std::bit_xor());
  return result;
}

std::string to_hex(const Id& id) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::uint8_t byte : id) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

std::string Contact::name() const {
  return cat("peer ", to_hex(id).substr(0, 8),
             is_dialable() ? " at " + printable(address, 100) : "");
}

PeerContext::PeerContext(EventLoop& loop, std::uint64_t seed, Duration heartbeat_timeout)
    : contact{id_of_peer(seed)}, random(seed), heartbeat_timeout(heartbeat_timeout), loop_(loop) {}

void PeerContext::post(EventLoop::Task task) { loop_.post(if_alive(std::move(task))); }

void PeerContext::post_after(Duration delay, EventLoop::Task task) {
  loop_.post_after(delay, if_alive(std::move(task)));
}

void PeerContext::post_every(Duration period, EventLoop::Task task) {
  post_after(period, [this, period, task = std::move(task)] {
    post_every(period, task);
    task();
  });
}

EventLoop::Task PeerContext::if_alive(EventLoop::Task task) const {
  return [alive = std::weak_ptr(alive_), task = std::move(task)] {
    if (!alive.expired()) task();
  };
}

}  // namespace thinwire::p2p
