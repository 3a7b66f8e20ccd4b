#include "swarm/directory.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxStock = std::size_t{256} << 20;
constexpr int kAtOnce = 4;
constexpr Duration kRefreshPeriod = std::chrono::minutes(5);

}  // namespace

// Asks the nearest peers that it knows of until they name none nearer. One that is late does not
// hold it up, as a frozen peer would otherwise cost every lookup the full time to lose it.
class Directory::Lookup : public std::enable_shared_from_this<Lookup> {
 public:
  Lookup(Directory& directory, Query query, std::function<void(Result)> done)
      : directory_(directory),
        self_(directory.self_),
        visit_{self_.contact, query.key, query.width, {}, query.read},
        done_(std::move(done)) {
    if (query.record) visit_.records.push_back(std::move(*query.record));
    query.hints.push_back(self_.contact);
    learn(query.hints, 1);
    learn(directory.routing_.nearest(query.key, Routing::kBucketSize), 1);
  }

  void advance() {
    if (finished_) return;
    int taken = 0;
    bool settled = true;
    for (auto& [apart, lead] : leads_) {
      if (lead.state == kLate || lead.state == kFailed) continue;
      if (taken++ == visit_.width) break;
      if (lead.state == kNew && count(kAsked) < kAtOnce) ask(lead);
      settled &= lead.state == kAnswered;
    }
    // If all are late, it is this peer's own link that is slow.
    if (settled && (heard_another_ || count(kLate) == 0)) finish();
  }

 private:
  enum State : std::uint8_t { kNew, kAsked, kLate, kAnswered, kFailed };
  struct Lead {
    Contact contact;
    int hops;
    State state = kNew;
  };

  std::ptrdiff_t count(State state) const {
    return std::ranges::count(leads_, state, [](const auto& entry) { return entry.second.state; });
  }

  void learn(const std::vector<Contact>& contacts, int hops) {
    for (const Contact& contact : contacts) {
      if (contact.direct() && !directory_.calls_.lost(contact.id))
        leads_.emplace(distance(contact.id, visit_.key), Lead{contact, hops});
    }
  }

  void ask(Lead& lead) {
    lead.state = kAsked;
    ++result_.calls;
    directory_.calls_.call(
        lead.contact, visit_,
        [&lead, asked = self_.now(), lookup = shared_from_this()](const ReplyTo<Visit>& reply) {
          lead.state = reply.failure ? kFailed : kAnswered;
          if (!reply.failure) lookup->take(lead, reply.answer, asked);
          lookup->advance();
        });
    const Duration limit = std::max(4 * directory_.usual_answer_time_, 2 * self_.tick);
    self_.after(limit, [&lead, weak = weak_from_this()] {
      const auto lookup = weak.lock();
      if (!lookup || lead.state != kAsked) return;
      lead.state = kLate;
      lookup->advance();
    });
  }

  void take(const Lead& lead, const Visit::Answer& answer, Duration asked) {
    if (lead.contact.id != self_.id()) {
      heard_another_ = true;
      directory_.routing_.add(lead.contact);
      directory_.usual_answer_time_ += (self_.now() - asked - directory_.usual_answer_time_) / 8;
    }
    learn(answer.nearest, lead.hops + 1);
    for (const Record& record : answer.records) found_.put(record, self_.now());
    result_.refused |= answer.refused;
  }

  void finish() {
    finished_ = true;
    for (const auto& [apart, lead] : leads_) {
      if (lead.state != kAnswered || result_.nearest.size() == visit_.width) continue;
      if (result_.nearest.empty()) result_.hops = lead.hops;
      result_.nearest.push_back(lead.contact);
    }
    result_.records = found_.live(self_.now());
    if (done_) std::exchange(done_, {})(std::move(result_));
  }

  Directory& directory_;
  Self& self_;
  Visit visit_;
  std::function<void(Result)> done_;
  std::map<Id, Lead> leads_;  // By distance.
  Shelf found_;
  Result result_;
  bool heard_another_ = false;
  bool finished_ = false;
};

Directory::Directory(Self& self, Calls& calls)
    : self_(self), calls_(calls), routing_(self.id()), usual_answer_time_(self.beat / 4) {
  calls.serve<Visit>([this](const Visit& visit, const Buffer&, const ResponderTo<Visit>& respond) {
    respond(serve(visit));
  });
  self.every(self.beat, [this] { tend(); });
  self.every(kRefreshPeriod, [this] { explore(); });
}

Record Directory::make_record(std::string subkey, std::string value, Duration lifetime) {
  return {std::move(subkey), std::move(value), self_.id(), ++sequence_, lifetime};
}

void Directory::look_up(Query query, std::function<void(Result)> done) {
  const auto lookup = std::make_shared<Lookup>(*this, std::move(query), std::move(done));
  self_.soon([lookup] { lookup->advance(); });
}

void Directory::explore(std::function<void()> introduced) {
  look_up({.key = self_.id(), .width = Routing::kBucketSize},
          [this, introduced = std::move(introduced)](const Result& result) {
            if (introduced) introduced();
            if (result.nearest.size() < Routing::kBucketSize) return;  // It has met them all.
            for (std::size_t depth = routing_.depth(result.nearest.back().id) + 1; depth-- > 0;)
              look_up({routing_.at_depth(depth, self_.random_id())});
          });
}

Visit::Answer Directory::serve(const Visit& visit) {
  routing_.add(visit.from);
  Visit::Answer answer{routing_.nearest(visit.key, std::max(visit.width, kReplicas) + kReplicas)};
  // With room to spare, as some that it knows to be nearer may have gone.
  const Id own = distance(self_.id(), visit.key);
  const auto nearer = [&](const Contact& peer) { return distance(peer.id, visit.key) < own; };
  if (std::ranges::count_if(answer.nearest, nearer) < 2 * kReplicas)
    answer.refused = !keep(visit.key, visit.records);
  if (visit.read) answer.records = held(visit.key);
  if (visit.width == 0) answer.nearest.clear();
  return answer;
}

std::vector<Record> Directory::held(const Id& key) const {
  const auto found = stock_.find(key);
  return found == stock_.end() ? std::vector<Record>() : found->second.shelf.live(self_.now());
}

bool Directory::keep(const Id& key, const std::vector<Record>& records) {
  if (records.empty()) return true;
  if (bytes_ > kMaxStock && !stock_.contains(key)) return false;
  Shelf& shelf = stock_[key].shelf;
  bool kept = true;
  bytes_ -= shelf.bytes();
  for (const Record& record : records) kept &= shelf.put(record, self_.now());
  bytes_ += shelf.bytes();
  return kept;
}

// Drops what has expired, and hands the rest to those that have newly become its keepers.
void Directory::tend() {
  bytes_ = 0;
  for (auto& [key, stock] : stock_) {
    stock.shelf.expire(self_.now());
    bytes_ += stock.shelf.bytes();
    const std::vector<Id> known = std::exchange(stock.fellows, {});
    for (const Contact& peer : routing_.nearest(key, kReplicas - 1)) {
      stock.fellows.push_back(peer.id);
      if (std::ranges::count(known, peer.id) == 0)
        calls_.call(peer, Visit{self_.contact, key, 0, held(key)});
    }
  }
  std::erase_if(stock_, [](const auto& entry) { return entry.second.shelf.bytes() == 0; });
}

}  // namespace thinwire::p2p
