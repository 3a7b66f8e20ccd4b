#pragma once

#include "swarm/calls.h"
#include "swarm/records.h"
#include "swarm/routing.h"

namespace thinwire::p2p {

/// The one request of the directory: Kademlia's ping, find and store at once.
struct Visit {
  static constexpr Method kMethod = Method::kVisit;
  auto fields() { return std::tie(from, key, width, records, read); }

  Contact from;
  Id key{};
  std::uint8_t width = 0;       ///< How many of the nearest peers to name.
  std::vector<Record> records;  ///< For it to keep, if it is near enough to the key.
  bool read = false;

  struct Answer {
    auto fields() { return std::tie(nearest, records, refused); }

    std::vector<Contact> nearest;
    std::vector<Record> records;
    bool refused = false;
  };
};

/// A Kademlia table (Maymounkov and Mazières, 2002) of small records that expire. Each is kept by
/// the peers whose ids are nearest to its key.
class Directory {
 public:
  static constexpr std::uint8_t kReplicas = 5;

  struct Query {
    Id key{};
    std::optional<Record> record;
    bool read = false;
    std::uint8_t width = kReplicas;
    std::vector<Contact> hints;
  };
  struct Result {
    std::vector<Contact> nearest;  ///< Of those that answered.
    std::vector<Record> records;
    bool refused = false;
    int hops = 0;
    int calls = 0;
  };

  Directory(Self& self, Calls& calls);

  Routing& routing() { return routing_; }
  Record make_record(std::string subkey, std::string value, Duration lifetime);

  /// Walks towards the key, leaving and reading records on the way.
  void look_up(Query query, std::function<void(Result)> done = {});
  /// Makes this peer known to its neighbours, and then fills its far buckets.
  void explore(std::function<void()> introduced = {});

  /// What this peer holds itself.
  std::vector<Record> held(const Id& key) const;
  bool keep(const Id& key, const std::vector<Record>& records);

 private:
  class Lookup;
  struct Stock {
    Shelf shelf;
    std::vector<Id> fellows;  // The other keepers, when they were last sent everything.
  };

  Visit::Answer serve(const Visit& visit);
  void tend();

  Self& self_;
  Calls& calls_;
  Routing routing_;
  std::map<Id, Stock> stock_;
  std::size_t bytes_ = 0;
  std::uint64_t sequence_ = 0;
  Duration usual_answer_time_;
};

}  // namespace thinwire::p2p
