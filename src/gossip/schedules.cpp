#include "thinwire/gossip/schedules.h"

#include <algorithm>
#include <bit>

#include "core/require.h"
#include "core/text.h"
#include "gossip/checks.h"

namespace thinwire::topology {
namespace {

// Builds a rank's round from `destination`, which returns where a rank sends: the rank itself if it
// sends nothing.
template <class Destination>
Round round_from(int size, int rank, Destination destination) {
  gossip::check_index(rank, size);
  Round round{.dst = Weights()};
  for (int sender = 0; sender < size; ++sender) {
    const int receiver = destination(sender);
    if (receiver == sender) continue;
    if (sender == rank) round.dst->emplace(receiver, 1);
    if (receiver == rank) round.src[sender] = 0;
  }
  round.self_weight = 1.0 / (std::ssize(round.src) + 1);
  for (auto& [source, weight] : round.src) weight = round.self_weight;
  return round;
}

// Cycles through the powers of two below `size`.
int distance_at(std::uint64_t step, int size) {
  return size == 1 ? 0 : 1 << step % std::bit_width(size - 1U);
}

int count_hosts(int size, int local_size, int min_local_size) {
  gossip::check_size(size);
  require(local_size >= min_local_size && size % local_size == 0 && size / local_size >= 2,
          cat("this schedule needs two or more equal hosts of ", min_local_size,
              " or more ranks, not ", size, " ranks with ", local_size, " on each"));
  return size / local_size;
}

// At each step, one local rank of each host sends to another host. The other ranks skip that rank,
// and send within their host.
Round inner_outer(int size, int local_size, int rank, std::uint64_t step, bool exponential) {
  const int hosts = count_hosts(size, local_size, 3);
  const int cross_host_rank = static_cast<int>(step % local_size);
  const int outer_distance = exponential ? distance_at(step, hosts) : 1;
  const int inner_distance = exponential ? distance_at(step, local_size - 1) : 1;
  return round_from(size, rank, [&](int sender) {
    const int local = sender % local_size;
    if (local == cross_host_rank) return (sender + outer_distance * local_size) % size;
    const int index = (local - (local > cross_host_rank) + inner_distance) % (local_size - 1);
    return sender - local + index + (index >= cross_host_rank);
  });
}

}  // namespace

Round round_of(const Topology& topology, int rank) {
  auto [self, sources] = topology.receive_weights(rank);
  return {self, std::move(sources), gossip::ones(topology.destinations(rank))};
}

Round one_peer(const Topology& topology, int rank, std::uint64_t step) {
  return round_from(topology.size(), rank, [&](int sender) {
    // Not a source of this rank.
    if (sender != rank && topology.weight(sender, rank) == 0) return sender;
    const std::vector<int> peers = topology.destinations(sender);
    const std::size_t before = std::lower_bound(peers.begin(), peers.end(), sender) - peers.begin();
    return peers.empty() ? sender : peers[(before + step % peers.size()) % peers.size()];
  });
}

Round one_peer_exponential(int size, int rank, std::uint64_t step) {
  gossip::check_size(size);
  return round_from(size, rank, [&](int from) { return (from + distance_at(step, size)) % size; });
}

Round host_exponential(int size, int local_size, int rank, std::uint64_t step) {
  const int hosts = count_hosts(size, local_size, 1);
  gossip::check_index(rank, size);
  return one_peer_exponential(hosts, rank / local_size, step);
}

Round inner_outer_ring(int size, int local_size, int rank, std::uint64_t step) {
  return inner_outer(size, local_size, rank, step, /*exponential=*/false);
}

Round inner_outer_exponential(int size, int local_size, int rank, std::uint64_t step) {
  return inner_outer(size, local_size, rank, step, /*exponential=*/true);
}

}  // namespace thinwire::topology
