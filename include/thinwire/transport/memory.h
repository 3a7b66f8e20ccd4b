#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// The links of a `MemoryNetwork`. By default they take no time.
struct LinkModel {
  Duration latency{};
  Duration jitter{};            ///< Up to this much more, at random. Order is kept.
  double bytes_per_second = 0;  ///< For each pair and direction; 0 is unlimited.
  std::uint64_t seed = 0;
};

/// The in-process engine: all ranks on one event loop. On a `SimulatedLoop` it runs the real
/// protocols against slow links and faults, in no real time and the same way every time.
class MemoryNetwork {
 public:
  MemoryNetwork(std::shared_ptr<EventLoop> loop, int size, LinkModel links = {});

  /// Once for each rank.
  Endpoint endpoint(int rank);

  /// As when a process dies: its peers get what it has sent, and then see it close.
  void kill(int rank);
  /// As when a process stops or its cable is pulled: nothing more passes, and nobody is told.
  void freeze(int rank);
  /// As when a link goes down and comes back: what is sent to or from `rank` meanwhile comes late.
  void interrupt(int rank, Duration outage);

 private:
  struct Wires;
  class Port;
  std::shared_ptr<EventLoop> loop_;
  std::shared_ptr<Wires> wires_;
};

}  // namespace thinwire
