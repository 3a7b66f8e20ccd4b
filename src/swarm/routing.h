#pragma once

#include "swarm/self.h"

namespace thinwire::p2p {

/// Kademlia's table: up to a bucketful of peers at each order of distance from this one.
class Routing {
 public:
  static constexpr std::size_t kBucketSize = 20;

  explicit Routing(const Id& own) : own_(own) {}

  /// A full bucket keeps those it has, as the longer a peer has stayed, the longer it will.
  void add(const Contact& peer);
  std::optional<Contact> remove(const Id& peer);
  std::vector<Contact> nearest(const Id& key, std::size_t count) const;

  /// How many leading bits an id shares with this peer's.
  std::size_t depth(const Id& id) const;
  /// `random`, moved to that depth.
  Id at_depth(std::size_t depth, Id random) const;

 private:
  Id own_;
  std::map<std::size_t, std::vector<Contact>> buckets_;
};

}  // namespace thinwire::p2p
