#include "swarm/peer_table.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {

const PeerProgress* PeerRecord::progress_for(const std::string& key) const {
  const auto found = progress_by_key.find(key);
  return found == progress_by_key.end() ? nullptr : &found->second;
}

PeerTable::PeerTable(PeerContext& context, RpcEndpoint& rpc, Dht& dht)
    : context_(context), rpc_(rpc), dht_(dht) {}

void PeerTable::start(std::function<void()> done) {
  listed_ = own_record.kind != PeerKind::kObserver;
  renew(/*read=*/true, [this, done = std::move(done)] {
    // This peer may have just become the coordinator, which needs all the records.
    if (context_.contact.is_dialable()) dht_.store_locally(key_, cached_records_);
    done();
  });
  context_.post_every(context_.heartbeat_interval, [this] {
    if (listed_) renew(/*read=*/!own_record.progress_by_key.empty());
  });
}

// Each read costs the replicas more as the swarm grows, so a large swarm publishes less often.
void PeerTable::publish_soon() {
  if (!listed_ || std::exchange(publish_scheduled_, true)) return;
  const Duration min_interval = context_.tick * static_cast<int>(4 + cached_records_.size()) / 10;
  context_.post_after(std::max(published_at_ + min_interval - context_.now(), Duration()), [this] {
    publish_scheduled_ = false;
    published_at_ = context_.now();
    renew(/*read=*/true);
  });
}

void PeerTable::renew(bool read, std::function<void()> done) {
  Dht::Query query{.key = key_, .read = read, .hints = replicas_};
  if (listed_) {
    own_record.stats = stats();
    own_record.contact = context_.contact;
    query.record = dht_.make_record(pack(context_.id()), pack(own_record), lifetime());
  }
  const auto on_result = [this, read, done = std::move(done)](Dht::Result result) {
    replicas_ = std::move(result.nearest);
    if (read) {
      cached_records_ = std::move(result.records);
      read_at_ = context_.now();
    }
    if (done) done();
  };
  dht_.look_up(std::move(query), on_result);
}

void PeerTable::leave() {
  if (!std::exchange(listed_, false)) return;
  const DhtRequest tombstone{
      Contact(), key_, 0, {dht_.make_record(pack(context_.id()), "", lifetime())}};
  for (const Contact& replica : replicas_) rpc_.call(replica, tombstone);
}

SwarmStats PeerTable::stats() const {
  const Transport::Counters traffic = rpc_.connections().traffic();
  return {own_record.stats.rounds, traffic.sent, traffic.received};
}

void PeerTable::fetch_peers(std::function<void(std::vector<PeerRecord>)> done) {
  renew(/*read=*/true, [this, done = std::move(done)] { done(cached_peers()); });
}

std::vector<PeerRecord> PeerTable::cached_peers() const {
  return live_peers(cached_records_, context_.now() - read_at_);
}

std::vector<PeerRecord> PeerTable::local_peers() const {
  return live_peers(dht_.local_records(key_), {});
}

std::vector<PeerRecord> PeerTable::live_peers(const std::vector<Record>& records,
                                              Duration since_read) const {
  std::vector<PeerRecord> peers;
  for (const Record& record : records) {
    PeerRecord peer;
    try {
      peer = unpack<PeerRecord>(record.value);
    } catch (const DecodeError&) {
      continue;  // For example, the empty record of a peer that has left.
    }
    const Duration age_when_read = std::max(lifetime() - record.lifetime, Duration());
    peer.age = age_when_read + since_read;
    const auto lost_at = rpc_.connections().lost_at(peer.contact.id);
    const bool lost = lost_at && context_.now() - peer.age < *lost_at + context_.heartbeat_interval;
    const bool silent =
        age_when_read > context_.heartbeat_timeout + context_.heartbeat_interval / 2;
    if (!lost && !silent && peer.kind <= PeerKind::kAuxiliary) peers.push_back(std::move(peer));
  }
  return peers;
}

std::optional<Contact> PeerTable::coordinator() const {
  std::vector<Contact> known = dht_.routing_table().nearest(key_, 1);
  std::ranges::copy_if(replicas_, std::back_inserter(known),
                       [this](const Contact& peer) { return !rpc_.lost(peer.id); });
  if (context_.contact.is_dialable()) known.push_back(context_.contact);
  if (known.empty()) return std::nullopt;
  return std::ranges::min(known, {},
                          [this](const Contact& peer) { return distance(peer.id, key_); });
}

}  // namespace thinwire::p2p
