#pragma once

// Kademlia's routing table.

#include "swarm/peer_context.h"

namespace thinwire::p2p {

/// The known peers that accept connections, in k-buckets: one bucket for each `depth`.
class RoutingTable {
 public:
  static constexpr std::size_t kBucketSize = 20;

  explicit RoutingTable(const Id& own_id) : own_id_(own_id) {}

  /// A full bucket keeps its old peers, because peers that have stayed long tend to stay longer.
  void add(const Contact& peer);
  std::optional<Contact> remove(const Id& peer);
  /// Returns up to `count` peers, nearest to `key` first.
  std::vector<Contact> nearest(const Id& key, std::size_t count) const;

  /// The number of leading bits that `id` shares with this peer's id.
  std::size_t depth(const Id& id) const;
  /// Returns an id at the given depth, whose remaining bits come from `random`.
  Id id_at_depth(std::size_t depth, Id random) const;

 private:
  Id own_id_;
  std::map<std::size_t, std::vector<Contact>> buckets_;  ///< By depth.
};

}  // namespace thinwire::p2p
