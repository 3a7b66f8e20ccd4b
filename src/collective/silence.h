#pragma once

// Failure detection by heartbeats.

#include "thinwire/collective/group.h"
#include "transport/channels.h"

namespace thinwire {

/// Sends a group's heartbeats, reports silent peers, and disconnects peers that stay silent.
///
/// A peer whose link is down cannot be told from a peer that is frozen for good. So unless the user
/// has set `heartbeat_timeout`, how long a peer may be silent depends on what this rank needs from
/// the peer. All calls happen on the event loop.
class SilenceMonitor {
 public:
  /// A peer counts as silent, and is reported, after this long without a byte from it.
  static constexpr Duration kReportAfter = std::chrono::seconds(10);

  /// How this rank depends on a peer, which decides how long the peer may be silent.
  enum class Dependency : std::uint8_t {
    kNone,     ///< Nothing is needed yet: no limit.
    kWaiting,  ///< This rank is waiting for the peer: the timeout, counted while waiting.
    /// This rank is leaving, and the peer may still lack its data: the timeout.
    kDraining,
    kFinished,  ///< This rank is leaving, and needs nothing more: `kReportAfter`.
  };

  SilenceMonitor(Channels& channels, const Endpoint& endpoint, const GroupOptions& options);

  Duration period() const { return period_; }
  /// Checks and pings every connected peer. Call this once per `period()`.
  void tick(const std::function<Dependency(int peer)>& dependency_on);

  bool is_silent(int peer) const { return peers_[peer].silence >= kReportAfter; }
  void disconnect(int peer);

 private:
  // Times are sums of periods, and are not read from the clock. So if this process was itself
  // stopped for a while, that time does not count against the peers.
  struct Peer {
    std::uint64_t heard = 0;  ///< The channels' `heard` counter when it last changed.
    Duration silence{};
    Duration awaited{};  // The last part of `silence`, in which this rank has needed the peer.
  };

  bool is_overdue(const Peer& peer, Dependency dependency) const;

  Channels& channels_;
  const int rank_;
  const Duration timeout_;
  const std::optional<Duration> heartbeat_timeout_;
  const Duration period_;
  const std::function<void(const std::string&)> warn_;
  std::vector<Peer> peers_;
};

}  // namespace thinwire
