#pragma once

#include <memory>
#include <string>

#include "thinwire/transport/network.h"

namespace thinwire {

/// A host's link to the middle of a `SimulatedInternet`, alike in both directions.
struct HostModel {
  Duration latency = std::chrono::milliseconds(1);
  double bytes_per_second = 1e9;
  /// Dialling it gets no answer.
  bool behind_nat = false;
};

/// Hosts on one event loop, for running a swarm's real protocols against slow links and faults. As
/// in TCP, a connection has a window, so a long link needs several to fill it.
class SimulatedInternet {
 public:
  static constexpr std::size_t kWindow = std::size_t{256} << 10;

  explicit SimulatedInternet(std::shared_ptr<EventLoop> loop, std::uint64_t seed = 0);

  Uplink add_host(const HostModel& model = {});

  /// As when a process dies: its peers get what has left it, and then see it close.
  void kill(const std::string& address);
  /// Nothing passes between different sides, and nobody is told. All begin on side 0. A host that
  /// is alone on its side looks frozen.
  void move(const std::string& address, int side);

 private:
  struct World;
  class Port;
  std::shared_ptr<EventLoop> loop_;
  std::shared_ptr<World> world_;
};

}  // namespace thinwire
