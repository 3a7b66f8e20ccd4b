#include "swarm/record_set.h"

#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {
namespace {

// Time in transit delays a record's expiry a little at each hop. If two records of one writer
// expire within this tolerance, their sequence numbers decide which is newer.
constexpr Duration kTransitTolerance = std::chrono::seconds(3);

std::size_t size_of(const Record& record) {
  return sizeof(Record) + record.subkey.size() + record.value.size();
}

}  // namespace

bool RecordSet::put(const Record& record, Duration now) {
  if (record.value.size() > Swarm::kMaxValue || record.subkey.size() > Swarm::kMaxName ||
      record.lifetime > Swarm::kLongestLifetime) {
    return false;
  }
  const Duration expiry = now + record.lifetime;
  std::size_t bytes = bytes_ + size_of(record);
  if (const auto found = entries_.find(record.subkey); found != entries_.end()) {
    const auto& [old, old_expiry] = found->second;
    const bool same_writer = old.writer == record.writer;
    if (same_writer && old.sequence == record.sequence) return true;
    const bool order_by_sequence =
        same_writer && abs(expiry - old_expiry) < kTransitTolerance && old_expiry > now;
    if (order_by_sequence ? record.sequence < old.sequence : expiry <= old_expiry) return false;
    bytes -= size_of(old);
  }
  if (bytes > kMaxBytes) return false;
  entries_[record.subkey] = {record, expiry};
  bytes_ = bytes;
  return true;
}

std::vector<Record> RecordSet::live(Duration now) const {
  std::vector<Record> records;
  for (const auto& [subkey, stored] : entries_) {
    if (stored.expiry > now) records.emplace_back(stored.record).lifetime = stored.expiry - now;
  }
  return records;
}

void RecordSet::expire(Duration now) {
  std::erase_if(entries_, [&](const auto& entry) {
    if (entry.second.expiry > now) return false;
    bytes_ -= size_of(entry.second.record);
    return true;
  });
}

}  // namespace thinwire::p2p
