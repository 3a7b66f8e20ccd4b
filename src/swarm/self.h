#pragma once

#include <array>
#include <random>

#include "core/serialize.h"
#include "thinwire/core/event_loop.h"
#include "thinwire/swarm/peer.h"

namespace thinwire {

inline auto fields(Version& it) { return std::tie(it.work, it.step, it.lineage); }
inline auto fields(Progress& it) {
  return std::tie(it.version, it.samples, it.samples_per_second, it.waiting, it.downloading,
                  it.finishing);
}
inline auto fields(SwarmStats& it) { return std::tie(it.rounds, it.bytes_sent, it.bytes_received); }

namespace p2p {

std::string pack(const auto& value) { return std::string(text_of(serialize(value))); }

template <class T>
T unpack(std::string_view bytes) {
  ByteReader reader(bytes_of(bytes), "message");
  T value = get<T, /*kBounded=*/true>(reader);
  if (!reader.rest().empty()) reader.fail("it is too long");
  return value;
}

/// Of a peer or of a key. The distance between two is their exclusive or.
using Id = std::array<std::uint8_t, 20>;

Id id_of_key(std::string_view key);
Id id_of_peer(std::uint64_t seed);
Id distance(const Id& a, const Id& b);
std::string to_hex(const Id& id);

/// How to reach a peer.
struct Contact {
  auto fields() { return std::tie(id, address, relay); }

  /// Whether it accepts connections.
  bool direct() const { return !address.empty() && !relay; }
  /// For messages.
  std::string name() const;

  Id id{};
  std::string address;  ///< That of its relay, if it has one.
  std::optional<Id> relay;
};

/// What all parts of one peer share: its name, its clock and its dice. They live and end together,
/// and all their calls happen on the event loop.
class Self {
 public:
  Self(EventLoop& loop, std::uint64_t seed, Duration patience);

  const Id& id() const { return contact.id; }
  Duration now() const { return loop_.now(); }
  Id random_id() { return id_of_peer(random()); }

  /// Tasks are dropped once the peer has gone.
  void soon(EventLoop::Task task);
  void after(Duration delay, EventLoop::Task task);
  void every(Duration period, EventLoop::Task task);

  Contact contact;
  std::mt19937_64 random;
  /// How long a peer may be silent. The other times of the protocol are multiples of it.
  const Duration patience;
  const Duration beat = patience / 3;
  const Duration tick = patience / 30;

 private:
  EventLoop::Task guarded(EventLoop::Task task) const;

  EventLoop& loop_;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

}  // namespace p2p
}  // namespace thinwire
