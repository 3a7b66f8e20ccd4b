#pragma once

// What a swarm's peers publish about themselves: kind, progress and traffic.

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/core/future.h"

namespace thinwire {

/// The role of a peer in a swarm.
enum class PeerKind : std::uint8_t {
  kFull,       ///< Accepts connections, has tensors, and reduces.
  kClient,     ///< Only dials out, so it reduces nothing. Others reach it through a relay.
  kAuxiliary,  ///< Reduces and relays for other peers, and has no tensors of its own.
  kObserver,   ///< Only reads. Other peers do not see it.
};

/// Identifies a state that peers advance in lockstep. Equal versions have seen the same rounds. Of
/// two different versions, the greater wins, and `work` is compared first.
struct Version {
  double work = 0;            ///< The total weight of the rounds so far.
  std::uint64_t step = 0;     ///< The number of rounds so far.
  std::uint64_t lineage = 0;  ///< A hash of the rounds' ids.

  auto operator<=>(const Version&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// A peer's progress in one piece of shared work, such as training one model.
struct Progress {
  Version version;                ///< The version of the peer's state.
  double samples = 0;             ///< Samples processed since the peer reached `version`.
  double samples_per_second = 0;  ///< The peer's throughput.
  bool waiting = false;           ///< Whether the peer has begun the next round.
  /// Whether the peer is fetching a newer state. Rounds then wait for it only if it is `waiting`.
  bool downloading = false;
  bool finishing = false;  ///< Whether the peer has taken its last step and waits for others.
};

/// Totals for one peer. The byte counts include framing, heartbeats and the directory, but not TLS.
struct SwarmStats {
  std::uint64_t rounds = 0;  ///< Completed averaging rounds.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

/// What a peer last published about itself.
struct PeerInfo {
  std::string id;       ///< As in `Swarm::id`.
  std::string address;  ///< "HOST:PORT", or empty for a client.
  PeerKind kind = PeerKind::kFull;
  std::string label;                       ///< As in `SwarmOptions::label`.
  std::optional<double> bytes_per_second;  ///< The link's speed, declared or measured.
  SwarmStats stats;
  std::map<std::string, Progress> progress;  ///< The latest report under each key.
  Duration age{};                            ///< The time since the peer published this.
};

}  // namespace thinwire
