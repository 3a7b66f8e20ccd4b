#include "swarm/records.h"

#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {
namespace {

// Each hop makes a record seem a little younger. Within this, its writer's own order decides.
constexpr Duration kTransit = std::chrono::seconds(3);

std::size_t size_of(const Record& record) {
  return sizeof(Record) + record.subkey.size() + record.value.size();
}

}  // namespace

bool Shelf::put(const Record& record, Duration now) {
  if (record.value.size() > Swarm::kMaxValue || record.subkey.size() > Swarm::kMaxName ||
      record.lifetime > Swarm::kLongestLifetime) {
    return false;
  }
  const Duration expiry = now + record.lifetime;
  std::size_t bytes = bytes_ + size_of(record);
  if (const auto found = held_.find(record.subkey); found != held_.end()) {
    const auto& [old, old_expiry] = found->second;
    const bool one_writer = old.writer == record.writer;
    if (one_writer && old.sequence == record.sequence) return true;
    const bool close = one_writer && abs(expiry - old_expiry) < kTransit && old_expiry > now;
    if (close ? record.sequence < old.sequence : expiry <= old_expiry) return false;
    bytes -= size_of(old);
  }
  if (bytes > kMaxBytes) return false;
  held_[record.subkey] = {record, expiry};
  bytes_ = bytes;
  return true;
}

std::vector<Record> Shelf::live(Duration now) const {
  std::vector<Record> records;
  for (const auto& [subkey, held] : held_) {
    if (held.expiry > now) records.emplace_back(held.record).lifetime = held.expiry - now;
  }
  return records;
}

void Shelf::expire(Duration now) {
  std::erase_if(held_, [&](const auto& entry) {
    if (entry.second.expiry > now) return false;
    bytes_ -= size_of(entry.second.record);
    return true;
  });
}

}  // namespace thinwire::p2p
