#pragma once

// The in-process engine, for tests, simulations and groups of threads.

#include <cstdint>
#include <memory>
#include <vector>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// The speed of the links of a `MemoryNetwork`. By default, delivery takes no time.
struct LinkModel {
  Duration latency{};           ///< One way.
  Duration jitter{};            ///< The most random delay added to a frame. Order is kept.
  double bytes_per_second = 0;  ///< For each pair and direction; 0 is unlimited.
  std::uint64_t seed = 0;       ///< Seeds the jitter.
};

/// The in-process engine, in which all ranks share one event loop. On a `SimulatedLoop` it runs the
/// real protocols against slow links and faults, deterministically and in simulated time.
///
/// The methods throw `std::out_of_range` if `rank` is not in the network.
class MemoryNetwork {
 public:
  /// Connects `size` ranks on `loop`, with the given `links` between each pair. Throws
  /// `std::invalid_argument` unless `size` is from 1 to `kMaxGroupSize`.
  MemoryNetwork(std::shared_ptr<EventLoop> loop, int size, LinkModel links = {});

  /// Returns the endpoint of `rank`. Throws `std::invalid_argument` on a second call for that rank.
  Endpoint endpoint(int rank);

  /// Simulates the death of `rank`'s process. Its peers receive what it has sent, and then see its
  /// connections close.
  void kill(int rank);
  /// Simulates a stopped process or a pulled cable. No more frames pass to or from `rank`, and no
  /// connection closes.
  void freeze(int rank);
  /// Simulates a link that goes down for `outage`. Frames sent to or from `rank` in that time
  /// arrive late.
  void interrupt(int rank, Duration outage);

 private:
  struct State;
  class RankTransport;
  std::shared_ptr<EventLoop> loop_;
  std::shared_ptr<State> state_;
};

}  // namespace thinwire
