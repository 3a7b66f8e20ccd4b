#pragma once

// Peer ids and addresses, message serialization, and the state shared by a peer's components.

#include <array>
#include <random>

#include "core/serialize.h"
#include "thinwire/core/event_loop.h"
#include "thinwire/swarm/peer.h"

namespace thinwire {

inline auto fields(Version& value) { return std::tie(value.work, value.step, value.lineage); }
inline auto fields(Progress& value) {
  return std::tie(value.version, value.samples, value.samples_per_second, value.waiting,
                  value.downloading, value.finishing);
}
inline auto fields(SwarmStats& value) {
  return std::tie(value.rounds, value.bytes_sent, value.bytes_received);
}

namespace p2p {

/// Serializes a message.
std::string pack(const auto& value) { return std::string(text_of(serialize(value))); }

/// Parses a message. Throws `DecodeError` unless `bytes` holds exactly one valid message.
template <class T>
T unpack(std::string_view bytes) {
  ByteReader reader(bytes_of(bytes), "message");
  T value = get<T, /*kBounded=*/true>(reader);
  if (!reader.rest().empty()) reader.fail("it is too long");
  return value;
}

/// A 160-bit Kademlia id, of a peer or of a DHT key.
using Id = std::array<std::uint8_t, 20>;

Id id_of_key(std::string_view key);
Id id_of_peer(std::uint64_t seed);
/// Kademlia's distance: the exclusive or of the two ids.
Id distance(const Id& a, const Id& b);
std::string to_hex(const Id& id);

/// How to reach a peer.
struct Contact {
  auto fields() { return std::tie(id, address, relay); }

  /// Whether the peer accepts connections. A client is reached through its relay instead.
  bool is_dialable() const { return !address.empty() && !relay; }
  /// Describes the peer for error messages.
  std::string name() const;

  Id id{};
  std::string address;  ///< The peer's address, or its relay's if it has a relay.
  std::optional<Id> relay;
};

/// State shared by a peer's components: peer id, event loop and random number generator. The
/// components are created and destroyed together, and run only on the event loop.
class PeerContext {
 public:
  PeerContext(EventLoop& loop, std::uint64_t seed, Duration heartbeat_timeout);

  const Id& id() const { return contact.id; }
  Duration now() const { return loop_.now(); }
  Id random_id() { return id_of_peer(random()); }

  /// These three schedule a task on the event loop. Tasks are dropped once the peer is destroyed.
  void post(EventLoop::Task task);
  void post_after(Duration delay, EventLoop::Task task);
  void post_every(Duration period, EventLoop::Task task);

  Contact contact;
  std::mt19937_64 random;
  /// The last round in which a custom codec failed in this peer's reducer, and its `CodecError`.
  std::pair<std::uint64_t, std::exception_ptr> reducer_failure;
  /// How long a peer may be silent before it is lost. The protocol's other times derive from this.
  const Duration heartbeat_timeout;
  /// The period of peer record renewals and long polls.
  const Duration heartbeat_interval = heartbeat_timeout / 3;
  /// The period of liveness checks, matchmaking passes and retries.
  const Duration tick = heartbeat_timeout / 30;

 private:
  EventLoop::Task if_alive(EventLoop::Task task) const;

  EventLoop& loop_;
  /// Scheduled tasks hold a weak pointer to this, to tell whether the peer still exists.
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

}  // namespace p2p
}  // namespace thinwire
