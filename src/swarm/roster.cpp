#include "swarm/roster.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {

const Standing* Card::standing(const std::string& key) const {
  const auto found = standings.find(key);
  return found == standings.end() ? nullptr : &found->second;
}

Roster::Roster(Self& self, Calls& calls, Directory& directory)
    : self_(self), calls_(calls), directory_(directory) {}

void Roster::start(std::function<void()> done) {
  listed_ = card.kind != PeerKind::kObserver;
  renew(/*read=*/true, [this, done = std::move(done)] {
    if (self_.contact.direct()) directory_.keep(key_, last_read_);  // It may be the host now.
    done();
  });
  self_.every(self_.beat, [this] {
    if (listed_) renew(/*read=*/!card.standings.empty());
  });
}

// Reading costs the keepers more with each peer, so a large swarm does it less often.
void Roster::announce() {
  if (!listed_ || std::exchange(announcing_, true)) return;
  const Duration pause = self_.tick * static_cast<int>(4 + last_read_.size()) / 10;
  self_.after(std::max(announced_at_ + pause - self_.now(), Duration()), [this] {
    announcing_ = false;
    announced_at_ = self_.now();
    renew(/*read=*/true);
  });
}

void Roster::renew(bool read, std::function<void()> done) {
  Directory::Query query{.key = key_, .read = read, .hints = keepers_};
  if (listed_) {
    card.stats = stats();
    card.contact = self_.contact;
    query.record = directory_.make_record(pack(self_.id()), pack(card), lifetime());
  }
  const auto take = [this, read, done = std::move(done)](Directory::Result result) {
    keepers_ = std::move(result.nearest);
    if (read) {
      last_read_ = std::move(result.records);
      read_at_ = self_.now();
    }
    if (done) done();
  };
  directory_.look_up(std::move(query), take);
}

void Roster::leave() {
  if (!std::exchange(listed_, false)) return;
  const Visit farewell{
      Contact(), key_, 0, {directory_.make_record(pack(self_.id()), "", lifetime())}};
  for (const Contact& keeper : keepers_) calls_.call(keeper, farewell);
}

SwarmStats Roster::stats() const {
  const Transport::Counters traffic = calls_.wires().traffic();
  return {card.stats.rounds, traffic.sent, traffic.received};
}

void Roster::read(std::function<void(std::vector<Card>)> done) {
  renew(/*read=*/true, [this, done = std::move(done)] { done(last_read()); });
}

std::vector<Card> Roster::last_read() const { return alive(last_read_, self_.now() - read_at_); }

std::vector<Card> Roster::held() const { return alive(directory_.held(key_), {}); }

std::vector<Card> Roster::alive(const std::vector<Record>& records, Duration since_read) const {
  std::vector<Card> cards;
  for (const Record& record : records) {
    Card other;
    try {
      other = unpack<Card>(record.value);
    } catch (const DecodeError&) {
      continue;  // Such as the blank of one that has left.
    }
    const Duration age_when_read = std::max(lifetime() - record.lifetime, Duration());
    other.age = age_when_read + since_read;
    const auto lost_at = calls_.wires().lost_at(other.contact.id);
    const bool lost = lost_at && self_.now() - other.age < *lost_at + self_.beat;
    const bool silent = age_when_read > self_.patience + self_.beat / 2;
    if (!lost && !silent && other.kind <= PeerKind::kAuxiliary) cards.push_back(std::move(other));
  }
  return cards;
}

std::optional<Contact> Roster::host() const {
  std::vector<Contact> known = directory_.routing().nearest(key_, 1);
  std::ranges::copy_if(keepers_, std::back_inserter(known),
                       [this](const Contact& peer) { return !calls_.lost(peer.id); });
  if (self_.contact.direct()) known.push_back(self_.contact);
  if (known.empty()) return std::nullopt;
  return std::ranges::min(known, {}, [this](const Contact& it) { return distance(it.id, key_); });
}

}  // namespace thinwire::p2p
