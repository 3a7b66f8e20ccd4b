#pragma once

#include "thinwire/collective/group.h"
#include "transport/channels.h"

namespace thinwire {

/// Sends a group's heartbeats, reports silent peers, and disconnects those that stay silent.
///
/// A peer whose link is down cannot be told from one that is frozen for good. So unless the user
/// has set `heartbeat_timeout`, how long a peer may be silent depends on what this rank needs of
/// it. All calls happen on the event loop.
class SilenceMonitor {
 public:
  /// A peer counts as silent, and is reported, after this long without a byte from it.
  static constexpr Duration kReportAfter = std::chrono::seconds(10);

  /// What this rank needs of a peer, and so how long that peer may be silent.
  enum class Need : std::uint8_t {
    kNothingYet,   ///< No limit.
    kAwaited,      ///< Until this rank has waited for the timeout.
    kLastReceipt,  ///< The timeout: this rank is leaving, and the peer may still lack its data.
    kNothingMore,  ///< `kReportAfter`: this rank is leaving.
  };

  SilenceMonitor(Channels& channels, const Endpoint& endpoint, const GroupOptions& options);

  Duration period() const { return period_; }
  /// To be called once per `period()`.
  void beat(const std::function<Need(int peer)>& need_of);

  bool is_silent(int peer) const { return peers_[peer].silence >= kReportAfter; }
  void disconnect(int peer);

 private:
  // Times are sums of beats, not read from the clock: if this process was itself stopped for a
  // while, that is not held against the others.
  struct Peer {
    std::uint64_t heard = 0;
    Duration silence{};
    Duration awaited{};  // The last part of `silence`, in which this rank has needed the peer.
  };

  bool is_overdue(const Peer& peer, Need need) const;

  Channels& channels_;
  const int rank_;
  const Duration timeout_;
  const std::optional<Duration> heartbeat_timeout_;
  const Duration period_;
  const std::function<void(const std::string&)> warn_;
  std::vector<Peer> peers_;
};

}  // namespace thinwire
