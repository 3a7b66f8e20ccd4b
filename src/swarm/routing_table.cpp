#include "swarm/routing_table.h"

#include <algorithm>

namespace thinwire::p2p {

void RoutingTable::add(const Contact& peer) {
  if (peer.id == own_id_ || !peer.is_dialable()) return;
  std::vector<Contact>& bucket = buckets_[depth(peer.id)];
  if (bucket.size() < kBucketSize && std::ranges::count(bucket, peer.id, &Contact::id) == 0)
    bucket.push_back(peer);
}

std::optional<Contact> RoutingTable::remove(const Id& peer) {
  std::vector<Contact>& bucket = buckets_[depth(peer)];
  const auto found = std::ranges::find(bucket, peer, &Contact::id);
  if (found == bucket.end()) return std::nullopt;
  Contact removed = std::move(*found);
  bucket.erase(found);
  return removed;
}

std::vector<Contact> RoutingTable::nearest(const Id& key, std::size_t count) const {
  std::vector<std::pair<Id, const Contact*>> by_distance;
  for (const auto& [depth, bucket] : buckets_) {
    for (const Contact& peer : bucket) by_distance.emplace_back(distance(peer.id, key), &peer);
  }
  const auto end =
      by_distance.begin() + static_cast<std::ptrdiff_t>(std::min(count, by_distance.size()));
  std::partial_sort(by_distance.begin(), end, by_distance.end());
  std::vector<Contact> found;
  std::transform(by_distance.begin(), end, std::back_inserter(found),
                 [](auto& entry) { return *entry.second; });
  return found;
}

std::size_t RoutingTable::depth(const Id& id) const {
  std::size_t shared = 0;
  for (const std::uint8_t byte : distance(id, own_id_)) {
    shared += std::countl_zero(byte);
    if (byte != 0) break;
  }
  return shared;
}

Id RoutingTable::id_at_depth(std::size_t depth, Id random) const {
  std::fill_n(random.begin(), depth / 8, 0);
  random.at(depth / 8) = (random.at(depth / 8) | 0x80) >> depth % 8;
  return distance(own_id_, random);
}

}  // namespace thinwire::p2p
