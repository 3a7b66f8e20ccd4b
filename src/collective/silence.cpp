#include "collective/silence.h"

#include <algorithm>
#include <utility>

#include "core/text.h"

namespace thinwire {
namespace {

constexpr int kHeartbeatsPerLimit = 20;

}  // namespace

SilenceMonitor::SilenceMonitor(Channels& channels, const Endpoint& endpoint,
                               const GroupOptions& options)
    : channels_(channels),
      rank_(endpoint.rank),
      timeout_(std::max(options.timeout, kReportAfter)),
      heartbeat_timeout_(options.heartbeat_timeout),
      period_(std::min(heartbeat_timeout_.value_or(kReportAfter), kReportAfter) /
              kHeartbeatsPerLimit),
      warn_(endpoint.warn),
      peers_(endpoint.size) {}

void SilenceMonitor::tick(const std::function<Dependency(int peer)>& dependency_on) {
  std::vector<int> fallen_silent;
  std::vector<int> recovered;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (!channels_.connected(peer)) continue;
    Peer& state = peers_[peer];
    const bool was_silent = is_silent(peer);
    if (const std::uint64_t heard = channels_.counters(peer).heard; heard != state.heard) {
      state = {.heard = heard};
    } else {
      const Dependency dependency = dependency_on(peer);
      state.silence += period_;
      state.awaited = dependency == Dependency::kNone ? Duration() : state.awaited + period_;
      if (is_overdue(state, dependency)) {
        disconnect(peer);
        continue;
      }
    }
    if (is_silent(peer) != was_silent) (was_silent ? recovered : fallen_silent).push_back(peer);
    channels_.ping(peer);
  }
  channels_.flush();

  if (warn_ && !fallen_silent.empty()) {
    warn_(cat("rank ", rank_, " reports ", describe_ranks(fallen_silent), " silent for ",
              describe(kReportAfter),
              ": a link is down, or a process is frozen. Collectives wait for up to ",
              describe(heartbeat_timeout_.value_or(timeout_))));
  }
  if (warn_ && !recovered.empty())
    warn_(cat("rank ", rank_, " hears from ", describe_ranks(recovered), " again"));
}

bool SilenceMonitor::is_overdue(const Peer& peer, Dependency dependency) const {
  if (heartbeat_timeout_) return peer.silence >= *heartbeat_timeout_;
  if (dependency == Dependency::kDraining) return peer.silence >= timeout_;
  if (dependency == Dependency::kFinished) return peer.silence >= kReportAfter;
  return peer.awaited >= timeout_;
}

void SilenceMonitor::disconnect(int peer) {
  channels_.disconnect(peer, cat("it has been silent for ", describe(peers_[peer].silence)));
}

}  // namespace thinwire
