#include "swarm/dht.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxStoredBytes = std::size_t{256} << 20;
constexpr int kParallelRequests = 4;  // Kademlia's alpha.
constexpr Duration kRefreshPeriod = std::chrono::minutes(5);

}  // namespace

// One iterative lookup. It queries the nearest known peers until they name no nearer peer. A peer
// that responds late is skipped, or a frozen peer would cost every lookup a heartbeat timeout.
class Dht::Lookup : public std::enable_shared_from_this<Lookup> {
 public:
  Lookup(Dht& dht, Query query, std::function<void(Result)> done)
      : dht_(dht),
        context_(dht.context_),
        request_{context_.contact, query.key, query.width, {}, query.read},
        done_(std::move(done)) {
    if (query.record) request_.records.push_back(std::move(*query.record));
    query.hints.push_back(context_.contact);
    add_candidates(query.hints, 1);
    add_candidates(dht.routing_table_.nearest(query.key, RoutingTable::kBucketSize), 1);
  }

  void advance() {
    if (finished_) return;
    int considered = 0;
    bool all_responded = true;
    for (auto& [key_distance, candidate] : candidates_) {
      if (candidate.state == kLate || candidate.state == kFailed) continue;
      if (considered++ == request_.width) break;
      if (candidate.state == kNew && count(kInFlight) < kParallelRequests) send_request(candidate);
      all_responded &= candidate.state == kResponded;
    }
    // If every remote peer is late, this peer's own link is slow, so the lookup keeps waiting.
    if (all_responded && (remote_responded_ || count(kLate) == 0)) finish();
  }

 private:
  enum State : std::uint8_t { kNew, kInFlight, kLate, kResponded, kFailed };
  struct Candidate {
    Contact contact;
    int hops;
    State state = kNew;
  };

  std::ptrdiff_t count(State state) const {
    return std::ranges::count(candidates_, state,
                              [](const auto& entry) { return entry.second.state; });
  }

  void add_candidates(const std::vector<Contact>& contacts, int hops) {
    for (const Contact& contact : contacts) {
      if (contact.is_dialable() && !dht_.rpc_.lost(contact.id))
        candidates_.emplace(distance(contact.id, request_.key), Candidate{contact, hops});
    }
  }

  void send_request(Candidate& candidate) {
    candidate.state = kInFlight;
    ++result_.calls;
    dht_.rpc_.call(candidate.contact, request_,
                   [&candidate, sent_at = context_.now(),
                    lookup = shared_from_this()](const ReplyTo<DhtRequest>& reply) {
                     candidate.state = reply.failure ? kFailed : kResponded;
                     if (!reply.failure) lookup->on_response(candidate, reply.response, sent_at);
                     lookup->advance();
                   });
    const Duration limit = std::max(4 * dht_.mean_response_time_, 2 * context_.tick);
    context_.post_after(limit, [&candidate, weak = weak_from_this()] {
      const auto lookup = weak.lock();
      if (!lookup || candidate.state != kInFlight) return;
      candidate.state = kLate;
      lookup->advance();
    });
  }

  void on_response(const Candidate& candidate, const DhtRequest::Response& response,
                   Duration sent_at) {
    if (candidate.contact.id != context_.id()) {
      remote_responded_ = true;
      dht_.routing_table_.add(candidate.contact);
      dht_.mean_response_time_ += (context_.now() - sent_at - dht_.mean_response_time_) / 8;
    }
    add_candidates(response.nearest, candidate.hops + 1);
    for (const Record& record : response.records) found_.put(record, context_.now());
    result_.refused |= response.refused;
  }

  void finish() {
    finished_ = true;
    for (const auto& [key_distance, candidate] : candidates_) {
      if (candidate.state != kResponded || result_.nearest.size() == request_.width) continue;
      if (result_.nearest.empty()) result_.hops = candidate.hops;
      result_.nearest.push_back(candidate.contact);
    }
    result_.records = found_.live(context_.now());
    if (done_) std::exchange(done_, {})(std::move(result_));
  }

  Dht& dht_;
  PeerContext& context_;
  DhtRequest request_;
  std::function<void(Result)> done_;
  std::map<Id, Candidate> candidates_;  // By distance to the key.
  RecordSet found_;
  Result result_;
  bool remote_responded_ = false;
  bool finished_ = false;
};

Dht::Dht(PeerContext& context, RpcEndpoint& rpc)
    : context_(context),
      rpc_(rpc),
      routing_table_(context.id()),
      mean_response_time_(context.heartbeat_interval / 4) {
  rpc.serve<DhtRequest>(
      [this](const DhtRequest& request, const Buffer&, const ResponderTo<DhtRequest>& respond) {
        respond(serve(request));
      });
  context.post_every(context.heartbeat_interval, [this] { maintain(); });
  context.post_every(kRefreshPeriod, [this] { refresh(); });
}

Record Dht::make_record(std::string subkey, std::string value, Duration lifetime) {
  return {std::move(subkey), std::move(value), context_.id(), ++sequence_, lifetime};
}

void Dht::look_up(Query query, std::function<void(Result)> done) {
  const auto lookup = std::make_shared<Lookup>(*this, std::move(query), std::move(done));
  context_.post([lookup] { lookup->advance(); });
}

void Dht::refresh(std::function<void()> on_announced) {
  look_up({.key = context_.id(), .width = RoutingTable::kBucketSize},
          [this, on_announced = std::move(on_announced)](const Result& result) {
            if (on_announced) on_announced();
            // Less than a full bucket means that the lookup has found every peer.
            if (result.nearest.size() < RoutingTable::kBucketSize) return;
            for (std::size_t depth = routing_table_.depth(result.nearest.back().id) + 1;
                 depth-- > 0;)
              look_up({routing_table_.id_at_depth(depth, context_.random_id())});
          });
}

DhtRequest::Response Dht::serve(const DhtRequest& request) {
  routing_table_.add(request.from);
  DhtRequest::Response response{
      routing_table_.nearest(request.key, std::max(request.width, kReplicas) + kReplicas)};
  // This peer stores the records if it is among the nearest `2 * kReplicas` to the key. The factor
  // of 2 allows for nearer peers that have gone.
  const Id own_distance = distance(context_.id(), request.key);
  const auto nearer = [&](const Contact& peer) {
    return distance(peer.id, request.key) < own_distance;
  };
  if (std::ranges::count_if(response.nearest, nearer) < 2 * kReplicas)
    response.refused = !store_locally(request.key, request.records);
  if (request.read) response.records = local_records(request.key);
  if (request.width == 0) response.nearest.clear();
  return response;
}

std::vector<Record> Dht::local_records(const Id& key) const {
  const auto found = storage_.find(key);
  return found == storage_.end() ? std::vector<Record>()
                                 : found->second.record_set.live(context_.now());
}

bool Dht::store_locally(const Id& key, const std::vector<Record>& records) {
  if (records.empty()) return true;
  if (bytes_ > kMaxStoredBytes && !storage_.contains(key)) return false;
  RecordSet& record_set = storage_[key].record_set;
  bool all_stored = true;
  bytes_ -= record_set.bytes();
  for (const Record& record : records) all_stored &= record_set.put(record, context_.now());
  bytes_ += record_set.bytes();
  return all_stored;
}

// Drops expired records, and sends the others to peers that have newly become their replicas.
void Dht::maintain() {
  bytes_ = 0;
  for (auto& [key, stored] : storage_) {
    stored.record_set.expire(context_.now());
    bytes_ += stored.record_set.bytes();
    const std::vector<Id> previous = std::exchange(stored.replica_peers, {});
    for (const Contact& peer : routing_table_.nearest(key, kReplicas - 1)) {
      stored.replica_peers.push_back(peer.id);
      if (std::ranges::count(previous, peer.id) == 0)
        rpc_.call(peer, DhtRequest{context_.contact, key, 0, local_records(key)});
    }
  }
  std::erase_if(storage_, [](const auto& entry) { return entry.second.record_set.bytes() == 0; });
}

}  // namespace thinwire::p2p
