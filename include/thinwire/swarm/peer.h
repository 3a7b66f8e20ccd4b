#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/core/future.h"

namespace thinwire {

enum class PeerKind : std::uint8_t {
  kFull,
  kClient,     ///< Only dials out, so it reduces nothing. Others reach it through a relay.
  kAuxiliary,  ///< Reduces and relays for the others, and has no tensors of its own.
  kObserver,   ///< Only reads. Nobody sees it.
};

/// Names a state that peers advance in lockstep. Equal versions have seen the same rounds, and of
/// two that differ, the greater has more work in it and prevails.
struct Version {
  double work = 0;  ///< The total weight of those rounds.
  std::uint64_t step = 0;
  std::uint64_t lineage = 0;

  auto operator<=>(const Version&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// How far a peer has come with one piece of shared work.
struct Progress {
  Version version;
  double samples = 0;  ///< Since it reached that version.
  double samples_per_second = 0;
  bool waiting = false;  ///< It has begun the next round.
  /// The peer is fetching a newer state. Rounds wait for it only if it is also `waiting`.
  bool downloading = false;
  bool finishing = false;  ///< The peer has taken its last step, and waits for the others.
};

struct SwarmStats {
  std::uint64_t rounds = 0;  ///< Completed ones.
  /// With framing, heartbeats and the directory, but without TLS.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

/// What a peer last said of itself.
struct PeerInfo {
  std::string id;
  std::string address;  ///< Empty for a client.
  PeerKind kind = PeerKind::kFull;
  std::string label;
  std::optional<double> bytes_per_second;
  SwarmStats stats;
  std::map<std::string, Progress> progress;
  Duration age{};
};

}  // namespace thinwire
