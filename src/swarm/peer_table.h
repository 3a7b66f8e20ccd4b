#pragma once

// The list of a run's live peers, kept in the DHT, and the choice of the coordinator.

#include "swarm/dht.h"

namespace thinwire::p2p {

/// What a peer publishes about one key, such as the key of an optimizer.
struct PeerProgress {
  auto fields() { return std::tie(progress, offers_state, catching_up); }

  Progress progress;
  bool offers_state = false;  ///< Whether the peer serves snapshots under the key.
  bool catching_up = false;   ///< Whether rounds should wait for the peer's download.
};

/// The speed of a peer's link: declared by the user, measured in a round, or unknown.
struct Bandwidth {
  auto fields() { return std::tie(bytes_per_second, measured); }

  bool declared() const { return bytes_per_second && !measured; }

  std::optional<double> bytes_per_second;
  bool measured = false;
};

/// What a peer publishes about itself.
struct PeerRecord {
  auto fields() { return std::tie(contact, kind, label, bandwidth, stats, progress_by_key); }

  /// Returns null if the peer has published nothing about `key`.
  const PeerProgress* progress_for(const std::string& key) const;

  Contact contact;
  PeerKind kind = PeerKind::kFull;
  std::string label;
  Bandwidth bandwidth;
  SwarmStats stats;
  std::map<std::string, PeerProgress> progress_by_key;

  Duration age{};  ///< The time since publication. The reader sets it, and it is not sent.
};

/// Tracks which peers are in the run. Every peer renews its `PeerRecord` under one shared DHT key,
/// once per heartbeat interval. The peer nearest to that key is the *coordinator*: it stores all
/// the records, so it does the matchmaking. If the coordinator is lost, the next nearest peer
/// already has a replica of the records.
class PeerTable {
 public:
  PeerTable(PeerContext& context, RpcEndpoint& rpc, Dht& dht);

  /// This peer's record. Call `publish_soon` after a change that others should see promptly.
  PeerRecord own_record;
  Duration measured_at{};  ///< When `own_record.bandwidth` was last measured.

  /// Starts renewing this peer's record, and calls `done` after the first renewal.
  void start(std::function<void()> done);
  void publish_soon();
  /// Replaces this peer's record with an empty value.
  void leave();
  SwarmStats stats() const;

  /// Passes the live peers to `done`, after a new DHT lookup.
  void fetch_peers(std::function<void(std::vector<PeerRecord>)> done);
  /// The live peers according to the last lookup.
  std::vector<PeerRecord> cached_peers() const;
  /// The live peers according to this peer's own replica of the records.
  std::vector<PeerRecord> local_peers() const;

  /// The coordinator, as far as this peer knows.
  std::optional<Contact> coordinator() const;

 private:
  void renew(bool read, std::function<void()> done = {});
  std::vector<PeerRecord> live_peers(const std::vector<Record>& records, Duration since_read) const;
  Duration lifetime() const { return 2 * context_.heartbeat_timeout; }

  PeerContext& context_;
  RpcEndpoint& rpc_;
  Dht& dht_;
  const Id key_ = id_of_key("peers");
  /// The peers nearest to `key_` in the last lookup.
  std::vector<Contact> replicas_;
  std::vector<Record> cached_records_;
  Duration read_at_{};
  Duration published_at_{};
  bool publish_scheduled_ = false;
  bool listed_ = false;  ///< Whether this peer publishes a record. An observer does not.
};

}  // namespace thinwire::p2p
