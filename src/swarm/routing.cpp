#include "swarm/routing.h"

#include <algorithm>

namespace thinwire::p2p {

void Routing::add(const Contact& peer) {
  if (peer.id == own_ || !peer.direct()) return;
  std::vector<Contact>& bucket = buckets_[depth(peer.id)];
  if (bucket.size() < kBucketSize && std::ranges::count(bucket, peer.id, &Contact::id) == 0)
    bucket.push_back(peer);
}

std::optional<Contact> Routing::remove(const Id& peer) {
  std::vector<Contact>& bucket = buckets_[depth(peer)];
  const auto found = std::ranges::find(bucket, peer, &Contact::id);
  if (found == bucket.end()) return std::nullopt;
  Contact removed = std::move(*found);
  bucket.erase(found);
  return removed;
}

std::vector<Contact> Routing::nearest(const Id& key, std::size_t count) const {
  std::vector<std::pair<Id, const Contact*>> all;
  for (const auto& [depth, bucket] : buckets_) {
    for (const Contact& peer : bucket) all.emplace_back(distance(peer.id, key), &peer);
  }
  const auto end = all.begin() + static_cast<std::ptrdiff_t>(std::min(count, all.size()));
  std::partial_sort(all.begin(), end, all.end());
  std::vector<Contact> found;
  std::transform(all.begin(), end, std::back_inserter(found), [](auto& it) { return *it.second; });
  return found;
}

std::size_t Routing::depth(const Id& id) const {
  std::size_t shared = 0;
  for (const std::uint8_t byte : distance(id, own_)) {
    shared += std::countl_zero(byte);
    if (byte != 0) break;
  }
  return shared;
}

Id Routing::at_depth(std::size_t depth, Id random) const {
  std::fill_n(random.begin(), depth / 8, 0);
  random.at(depth / 8) = (random.at(depth / 8) | 0x80) >> depth % 8;
  return distance(own_, random);
}

}  // namespace thinwire::p2p
