#include "swarm/self.h"

#include <algorithm>

#include "core/sha256.h"

namespace thinwire::p2p {

Id id_of_key(std::string_view key) { return load<Id>(Sha256::of(bytes_of(key)).data()); }

Id id_of_peer(std::uint64_t seed) { return id_of_key(cat("peer ", seed)); }

Id distance(const Id& a, const Id& b) {
  Id apart;
  std::ranges::transform(a, b, apart.begin(), std::bit_xor());
  return apart;
}

std::string to_hex(const Id& id) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::uint8_t byte : id) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

std::string Contact::name() const {
  return cat("peer ", to_hex(id).substr(0, 8), direct() ? " at " + printable(address, 100) : "");
}

Self::Self(EventLoop& loop, std::uint64_t seed, Duration patience)
    : contact{id_of_peer(seed)}, random(seed), patience(patience), loop_(loop) {}

void Self::soon(EventLoop::Task task) { loop_.post(guarded(std::move(task))); }

void Self::after(Duration delay, EventLoop::Task task) {
  loop_.post_after(delay, guarded(std::move(task)));
}

void Self::every(Duration period, EventLoop::Task task) {
  after(period, [this, period, task = std::move(task)] {
    every(period, task);
    task();
  });
}

EventLoop::Task Self::guarded(EventLoop::Task task) const {
  return [alive = std::weak_ptr(alive_), task = std::move(task)] {
    if (!alive.expired()) task();
  };
}

}  // namespace thinwire::p2p
