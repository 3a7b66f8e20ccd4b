#pragma once

// A simulated wide-area network, for testing swarms.

#include <memory>
#include <string>

#include "thinwire/transport/network.h"

namespace thinwire {

/// A host's link to the core of a `SimulatedInternet`. Both directions are alike.
struct HostModel {
  /// One way. The latency between two hosts is the sum of theirs.
  Duration latency = std::chrono::milliseconds(1);
  double bytes_per_second = 1e9;  ///< Shared by all of the host's connections.
  /// If set, attempts to connect to the host get no response.
  bool behind_nat = false;
};

/// Simulates hosts on one event loop, to run a swarm's real protocols against slow links and
/// faults. As in TCP, each connection has a window, so a link with high latency needs several
/// connections to fill it.
///
/// The methods throw `std::out_of_range` if no host has the given `address`.
class SimulatedInternet {
 public:
  /// The window of each connection: how many unacknowledged bytes stop its sender.
  static constexpr std::size_t kWindow = std::size_t{256} << 10;

  /// A network on `loop` with no hosts yet. Each host's `Uplink::seed` is derived from `seed`.
  explicit SimulatedInternet(std::shared_ptr<EventLoop> loop, std::uint64_t seed = 0);

  /// Adds a host with the link `model`, and returns the uplink for a `Swarm` on that host.
  Uplink add_host(const HostModel& model = {});

  /// Simulates the death of the process at `address`. Its peers receive the bytes that it has
  /// already sent, and then see its connections close.
  void kill(const std::string& address);
  /// Moves the host at `address` to one `side` of a network partition. No bytes pass between
  /// different sides, and no connection closes. All hosts begin on side 0. A host that is alone on
  /// its side looks frozen.
  void move(const std::string& address, int side);

 private:
  struct State;
  class HostNetwork;
  std::shared_ptr<EventLoop> loop_;
  std::shared_ptr<State> state_;
};

}  // namespace thinwire
