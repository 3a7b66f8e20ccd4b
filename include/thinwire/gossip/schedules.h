#pragma once

// Neighbours that change from step to step. Each is a pure function, so that training can resume
// at any step.

#include "thinwire/gossip/topology.h"

namespace thinwire::topology {

/// One rank's part in a round. It gets `self_weight` times its own values, plus for each source its
/// weight in `src`, times this rank's in that source's `dst`, times its values.
struct Round {
  double self_weight = 1;
  Weights src;
  /// Without any, messages follow the topology, and sources that are left out count as 0.
  std::optional<Weights> dst;
};

/// A rank's part in one round over any matrix, such as one of `base`.
Round round_of(const Topology& topology, int rank);

// In these, a rank sends to one other, and takes the plain mean of itself and what it gets.

/// Each rank takes its destinations in turn, the nearest after it first.
Round one_peer(const Topology& topology, int rank, std::uint64_t step);
/// That of `exponential(size)`. If the size is 2^k, any k steps in a row give the exact mean.
Round one_peer_exponential(int size, int rank, std::uint64_t step);
/// The same between hosts of `local_size` ranks, for `hierarchical_average`.
Round host_exponential(int size, int local_size, int rank, std::uint64_t step);
/// One rank of each host sends to another host, and the rest among themselves.
Round inner_outer_ring(int size, int local_size, int rank, std::uint64_t step);
Round inner_outer_exponential(int size, int local_size, int rank, std::uint64_t step);

}  // namespace thinwire::topology
