#pragma once

// The distributed hash table (DHT) that holds the list of peers and the users' records.

#include "swarm/record_set.h"
#include "swarm/routing_table.h"
#include "swarm/rpc_endpoint.h"

namespace thinwire::p2p {

/// The DHT's only request. It combines Kademlia's PING, FIND_NODE, FIND_VALUE and STORE.
struct DhtRequest {
  static constexpr Method kMethod = Method::kDht;
  auto fields() { return std::tie(from, key, width, records, read); }

  Contact from;
  Id key{};
  std::uint8_t width = 0;       ///< How many peers nearest to the key the caller wants.
  std::vector<Record> records;  ///< The receiver stores these if it is near enough to the key.
  bool read = false;            ///< Whether to return the records stored under the key.

  struct Response {
    auto fields() { return std::tie(nearest, records, refused); }

    std::vector<Contact> nearest;
    std::vector<Record> records;
    bool refused = false;  ///< Whether the receiver rejected any record.
  };
};

/// A Kademlia DHT (Maymounkov and Mazières, 2002) of small records that expire. Each record is
/// stored by the `kReplicas` peers whose ids are nearest to its key.
class Dht {
 public:
  static constexpr std::uint8_t kReplicas = 5;

  /// The arguments of a lookup.
  struct Query {
    Id key{};
    std::optional<Record> record;    ///< A record to store under the key.
    bool read = false;               ///< Whether to fetch the key's records.
    std::uint8_t width = kReplicas;  ///< How many nearest peers to find.
    std::vector<Contact> hints;      ///< Candidates besides those of the routing table.
  };
  /// The outcome of a lookup.
  struct Result {
    std::vector<Contact> nearest;  ///< The nearest peers that responded.
    std::vector<Record> records;
    bool refused = false;  ///< Whether any peer rejected the record.
    int hops = 0;          ///< The length of the path to the nearest peer.
    int calls = 0;         ///< The number of requests sent.
  };

  Dht(PeerContext& context, RpcEndpoint& rpc);

  RoutingTable& routing_table() { return routing_table_; }
  /// Returns a record with this peer as its writer, and the next sequence number.
  Record make_record(std::string subkey, std::string value, Duration lifetime);

  /// Runs an iterative lookup of the key, storing and reading records on the way.
  void look_up(Query query, std::function<void(Result)> done = {});
  /// Looks up this peer's own id, which makes the peer known to its neighbours. Then calls
  /// `on_announced`, and fills the far buckets of the routing table.
  void refresh(std::function<void()> on_announced = {});

  /// The live records in this peer's own storage.
  std::vector<Record> local_records(const Id& key) const;
  /// Adds records to this peer's own storage. Returns false if any record is rejected.
  bool store_locally(const Id& key, const std::vector<Record>& records);

 private:
  class Lookup;
  struct StoredKey {
    RecordSet record_set;
    std::vector<Id> replica_peers;  ///< The other replicas, as of the last `maintain`.
  };

  DhtRequest::Response serve(const DhtRequest& request);
  void maintain();

  PeerContext& context_;
  RpcEndpoint& rpc_;
  RoutingTable routing_table_;
  std::map<Id, StoredKey> storage_;
  std::size_t bytes_ = 0;  ///< The size of all stored records.
  std::uint64_t sequence_ = 0;
  Duration mean_response_time_;  ///< An exponential moving average.
};

}  // namespace thinwire::p2p
