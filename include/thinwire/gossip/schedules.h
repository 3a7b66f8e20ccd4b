#pragma once

// Schedules, in which a rank's neighbours change from step to step. Each schedule is a pure
// function, so that training can resume at any step.
//
// Each function returns the round of `rank`, and throws `std::invalid_argument` if the rank or a
// size is out of range. `size` is the group size, `local_size` the number of ranks on each host,
// and `step` the training step.

#include "thinwire/gossip/topology.h"

namespace thinwire::topology {

/// One rank's part in a round of averaging. The rank's result is `self_weight` times its own
/// values, plus a term for each source: the source's weight in `src`, times this rank's weight in
/// the source's `dst`, times the source's values.
struct Round {
  double self_weight = 1;
  Weights src;  ///< The sources, with the weights that this rank applies.
  /// The destinations, with the weights of this rank's messages to them. If not set, messages
  /// follow the topology, and sources that `src` leaves out have weight 0.
  std::optional<Weights> dst;
};

/// Returns a rank's part in one round over any topology, such as a round of `base`.
Round round_of(const Topology& topology, int rank);

// In the following schedules, a rank sends to one other rank, and takes the plain mean of its own
// values and those that it receives.

/// Each rank cycles through its destinations in `topology`, starting with the nearest after itself.
Round one_peer(const Topology& topology, int rank, std::uint64_t step);
/// `one_peer` over `exponential(size)`. If the size is 2^k, any k steps in a row give the exact
/// mean.
Round one_peer_exponential(int size, int rank, std::uint64_t step);
/// `one_peer_exponential` between two or more hosts, for `hierarchical_average`. The round numbers
/// hosts in place of ranks.
Round host_exponential(int size, int local_size, int rank, std::uint64_t step);
/// One rank of each host sends to the next host, and the other ranks send in a ring within their
/// host. Needs two or more equal hosts of three or more ranks.
Round inner_outer_ring(int size, int local_size, int rank, std::uint64_t step);
/// Like `inner_outer_ring`, but both distances cycle through the powers of two.
Round inner_outer_exponential(int size, int local_size, int rank, std::uint64_t step);

}  // namespace thinwire::topology
