#include "thinwire/gossip/schedules.h"

#include <algorithm>
#include <bit>

#include "core/require.h"
#include "core/text.h"
#include "gossip/checks.h"

namespace thinwire::topology {
namespace {

// From where each rank sends, if anywhere.
template <class Destination>
Round round_from(int size, int rank, Destination destination) {
  gossip::check_member(rank, size);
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

// The powers of two below `size`, in turn.
int distance_at(std::uint64_t step, int size) {
  return size == 1 ? 0 : 1 << step % std::bit_width(size - 1U);
}

int count_hosts(int size, int local_size, int least_local_size) {
  gossip::check_size(size);
  require(local_size >= least_local_size && size % local_size == 0 && size / local_size >= 2,
          cat("this schedule needs two or more equal hosts of ", least_local_size,
              " or more ranks, not ", size, " ranks with ", local_size, " on each"));
  return size / local_size;
}

Round inner_outer(int size, int local_size, int rank, std::uint64_t step, bool exponential) {
  const int hosts = count_hosts(size, local_size, 3);
  const int outside = static_cast<int>(step % local_size);
  const int outer = exponential ? distance_at(step, hosts) : 1;
  const int inner = exponential ? distance_at(step, local_size - 1) : 1;
  return round_from(size, rank, [&](int sender) {
    const int local = sender % local_size;
    if (local == outside) return (sender + outer * local_size) % size;
    const int place = (local - (local > outside) + inner) % (local_size - 1);
    return sender - local + place + (place >= outside);
  });
}

}  // namespace

Round round_of(const Topology& topology, int rank) {
  auto [self, sources] = topology.receive_weights(rank);
  return {self, std::move(sources), gossip::ones(topology.destinations(rank))};
}

Round one_peer(const Topology& topology, int rank, std::uint64_t step) {
  return round_from(topology.size(), rank, [&](int sender) {
    if (sender != rank && topology.weight(sender, rank) == 0) return sender;  // Of no concern.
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
  gossip::check_member(rank, size);
  return one_peer_exponential(hosts, rank / local_size, step);
}

Round inner_outer_ring(int size, int local_size, int rank, std::uint64_t step) {
  return inner_outer(size, local_size, rank, step, /*exponential=*/false);
}

Round inner_outer_exponential(int size, int local_size, int rank, std::uint64_t step) {
  return inner_outer(size, local_size, rank, step, /*exponential=*/true);
}

}  // namespace thinwire::topology
