#include "swarm/wires.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

using namespace std::chrono_literals;

enum Tag : std::uint32_t { kGreeting, kWhole, kHead, kBody, kPing, kPong, kIdle, kLeaving, kFull };

constexpr std::string_view kMagic = "TWN";
constexpr std::uint8_t kVersion = 2;  // Of the whole swarm protocol.

constexpr int kTicksPerPing = 5;
// One connection may stall for a while on a crowded link, but not for ever.
constexpr int kPatienceForOneWire = 10;
constexpr int kPatienceToForget = 10;
constexpr Duration kIdleLimit = 60s;
constexpr Duration kLongLink = 20ms;
constexpr int kWiresOnLongLink = 4;

struct Greeting {
  auto fields() { return std::tie(from, expected, bulk); }

  Id from;
  std::optional<Id> expected;
  bool bulk;
};

void add(Transport::Counters& total, const Transport::Counters& more) {
  total.sent += more.sent;
  total.received += more.received;
}

}  // namespace

Wires::Wires(Self& self, std::unique_ptr<Network> network, std::optional<int> bulk_wires,
             Listener& listener)
    : self_(self), bulk_wires_(bulk_wires), listener_(listener), network_(std::move(network)) {
  network_->start(*this, pool_);
  self_.every(self_.tick, [this] { listen(); });
  self_.every(self_.patience / 2, [this] { sweep(); });
}

std::optional<int> Wires::route(const Contact& to, Lane lane) {
  if (leaving_) return std::nullopt;
  if (!to.direct()) lane = Lane::kControl;
  if (const auto found = peers_.find(to.id); found != peers_.end()) {
    const Peer& peer = found->second;
    std::vector<int> bulk;
    for (const int number : peer.wires) {
      const Wire& wire = wires_.at(number);
      if (wire.lane != lane) continue;
      if (lane == Lane::kControl) return number;  // Always the oldest, which keeps the order.
      bulk.push_back(number);
    }
    const auto load = [this](int number) { return wires_.at(number).awaited; };
    const int most = bulk_wires_.value_or(peer.round_trip > kLongLink ? kWiresOnLongLink : 1);
    const auto best = std::ranges::min_element(bulk, {}, load);
    if (best != bulk.end() && (load(*best) == 0 || std::ssize(bulk) >= most)) return *best;
  }
  if (!to.direct()) return std::nullopt;
  return dial(to.address, to.id, lane);
}

void Wires::probe(const std::string& address, Found found) {
  if (leaving_) return;
  const int number = dial(address, std::nullopt, Lane::kControl);
  wires_.at(number).found = std::move(found);
}

int Wires::dial(const std::string& address, const std::optional<Id>& peer, Lane lane) {
  const int number = network_->dial(address);
  wires_[number] = {
      .peer = peer, .lane = lane, .dialled = true, .opened = self_.now(), .used = self_.now()};
  if (peer) peers_[*peer].wires.insert(number);
  greet(number, peer, lane);
  return number;
}

void Wires::greet(int wire, const std::optional<Id>& expected, Lane lane) {
  const Greeting greeting{self_.id(), expected, lane == Lane::kBulk};
  transmit(wire, kGreeting, cat(kMagic, pack(kVersion), pack(greeting)));
}

void Wires::transmit(int wire, std::uint32_t tag, std::string_view bytes) {
  network_->send(wire, {tag, pool_.copy(bytes_of(bytes))});
  network_->flush();
}

// Then it is about to be cut, and takes nothing more.
bool Wires::is_clogged(int wire) {
  bool& clogged = wires_.at(wire).clogged;
  const Transport::Counters bytes = network_->counters(wire);
  if (clogged || bytes.queued - bytes.sent <= kMostQueued) return clogged;
  self_.soon([this, wire] { on_closed(wire, "over 256 MiB are waiting for it to read them"); });
  return clogged = true;
}

void Wires::send(int wire, const Message& message) {
  if (!wires_.contains(wire) || is_clogged(wire)) return;
  if (message.body.size() == 0) return transmit(wire, kWhole, message.head);
  network_->send(wire, {kHead, pool_.copy(bytes_of(message.head))});
  network_->send(wire, {kBody, message.body});
  network_->flush();
}

void Wires::await(int wire, int more) {
  const auto found = wires_.find(wire);
  if (found == wires_.end()) return;
  found->second.awaited += more;
  found->second.used = self_.now();
  awaited_.insert(found->second.peer.value());
}

void Wires::on_frame(int number, Frame frame) {
  Wire& wire = wires_[number];
  if (!wire.greeted) return on_greeting(number, frame);
  const std::string_view text = text_of(frame.body.bytes());
  switch (frame.tag) {
    case kHead:
      wire.head = text;
      return;
    case kWhole:
      wire.used = self_.now();
      return listener_.on_message(number, {std::string(text)});
    case kBody:
      wire.used = self_.now();
      return listener_.on_message(number, {std::exchange(wire.head, {}), frame.body});
    case kPing:
      wire.used = self_.now();
      if (!is_clogged(number)) transmit(number, kPong, "");
      return;
    case kPong:
      return;
    case kIdle:
      return cut(number, "it closed an idle connection");
    case kLeaving:  // Its other wires stay open, as answers may still be on them.
      mark_lost(*wire.peer, /*left=*/true);
      return cut(number, "it left");
    default:
      return on_closed(number, "it sent a frame of an unknown kind");
  }
}

void Wires::on_greeting(int number, const Frame& frame) {
  Wire& wire = wires_.at(number);
  const bool too_many = !wire.dialled && wires_.size() > kMostWires;
  if (too_many) transmit(number, kFull, "");
  if (too_many || frame.tag == kFull)
    return cut(number, cat("it has its limit of ", kMostWires, " connections"));
  Greeting greeting{};
  try {
    ByteReader reader(frame.body.bytes(), "greeting");
    if (!wire.dialled) greet(number, std::nullopt, Lane::kControl);
    reader.expect_format(kMagic, kVersion);
    greeting = get<Greeting>(reader);
  } catch (const DecodeError& error) {
    return on_closed(number, error.what());
  }
  if (leaving_ && !wire.dialled) return cut(number, "");
  if (greeting.expected.value_or(self_.id()) != self_.id() ||
      wire.peer.value_or(greeting.from) != greeting.from) {
    return on_closed(number, "another peer has its address now");
  }

  Peer& peer = peers_[greeting.from];
  if (wire.dialled) {  // TCP, TLS and the greeting take a round trip each.
    const Duration round_trip = (self_.now() - wire.opened) / 3;
    peer.round_trip = std::min(peer.round_trip.value_or(round_trip), round_trip);
  } else if (greeting.bulk) {
    wire.lane = Lane::kBulk;
  }
  wire.peer = greeting.from;
  wire.greeted = true;
  wire.used = self_.now();
  peer.wires.insert(number);
  lost_.erase(greeting.from);
  // One that was dialled during an outage would keep its calls until TCP's next, distant try.
  for (const int other : std::set(peer.wires)) {
    const Wire& stale = wires_.at(other);
    const Duration due = self_.beat + 4 * peer.round_trip.value_or(Duration());
    if (!stale.greeted && stale.lane == Lane::kControl && self_.now() - stale.opened > due)
      cut(other, "dialling it took too long");
  }
  if (const Found found = std::exchange(wire.found, {})) found(greeting.from, "");
}

void Wires::on_closed(int wire, const std::string& why) {
  const auto found = wires_.find(wire);
  if (found == wires_.end()) return;
  const std::optional<Id> peer = found->second.peer;
  peer && !leaving_ ? lose(*peer, why) : cut(wire, why);
}

void Wires::lose(const Id& peer, const std::string& why) {
  mark_lost(peer, /*left=*/false);
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  for (const int wire : std::set(found->second.wires)) cut(wire, why);
}

void Wires::mark_lost(const Id& peer, bool left) {
  if (peer == self_.id()) return;
  lost_[peer] = self_.now();
  listener_.on_lost(peer, left);
}

std::optional<Duration> Wires::lost_at(const Id& peer) const {
  const auto found = lost_.find(peer);
  return found == lost_.end() ? std::nullopt : std::optional(found->second);
}

void Wires::cut(int number, const std::string& why) {
  const auto entry = wires_.extract(number);
  const Wire& wire = entry.mapped();
  add(past_[wire.lane], network_->counters(number));
  network_->disconnect(number);
  if (wire.peer) {
    peers_[*wire.peer].wires.erase(number);
    if (peers_[*wire.peer].wires.empty()) peers_.erase(*wire.peer);
  }
  // Later, so that whoever hears of it finds no wire that is about to be cut as well.
  self_.soon([this, number, why, found = wire.found] {
    found ? found(std::nullopt, why) : listener_.on_cut(number, why);
  });
}

// Silence is counted in ticks and not by the clock, so a peer that was stopped itself blames
// nobody for it.
void Wires::listen() {
  for (const Id& id : std::set(awaited_)) {
    const auto found = peers_.find(id);
    const auto is_awaited = [this](int wire) { return wires_.at(wire).awaited > 0; };
    if (found != peers_.end() && std::ranges::any_of(found->second.wires, is_awaited)) {
      if (const auto why = check(found->second)) lose(id, *why);
      continue;
    }
    if (found != peers_.end()) found->second.silent_ticks = 0;
    awaited_.erase(id);
  }
}

void Wires::sweep() {
  std::vector<int> unwanted;
  for (auto& [number, wire] : wires_) {
    if (!wire.peer && self_.now() - wire.opened > self_.patience) unwanted.push_back(number);
    if (wire.peer && wire.awaited == 0 && self_.now() - wire.used > kIdleLimit) {
      transmit(number, kIdle, "");
      unwanted.push_back(number);
    }
  }
  for (const int number : unwanted) cut(number, "it does not answer");
  std::erase_if(lost_, [this](const auto& entry) {
    return self_.now() - entry.second > kPatienceToForget * self_.patience;
  });
}

// Returns why the peer is lost, if it is.
std::optional<std::string> Wires::check(Peer& peer) {
  ++peer.silent_ticks;
  for (const int number : peer.wires) {
    Wire& wire = wires_.at(number);
    const Transport::Counters now = network_->counters(number);
    const Transport::Counters before = std::exchange(wire.seen, now);
    if (now.heard != before.heard) peer.silent_ticks = 0;
    // While much is going out, a ping would only wait behind it.
    const bool draining = now.sent != before.sent && now.sent < now.queued;
    const bool alive = wire.awaited == 0 || draining || now.heard != before.heard;
    wire.silent_ticks = alive ? 0 : wire.silent_ticks + 1;
    if (wire.silent_ticks % kTicksPerPing == kTicksPerPing - 1) transmit(number, kPing, "");
    if (wire.silent_ticks * self_.tick > kPatienceForOneWire * self_.patience)
      return "a connection to it is stuck";
  }
  if (peer.silent_ticks * self_.tick < self_.patience) return std::nullopt;
  return cat("it has been silent for ", describe(self_.patience));
}

Transport::Counters Wires::traffic(std::optional<Lane> lane) const {
  Transport::Counters total;
  for (const auto& [past_lane, counters] : past_) {
    if (!lane || past_lane == lane) add(total, counters);
  }
  for (const auto& [number, wire] : wires_) {
    if (!lane || wire.lane == lane) add(total, network_->counters(number));
  }
  return total;
}

void Wires::leave() {
  leaving_ = true;
  for (const auto& [number, wire] : wires_) transmit(number, kLeaving, "");
}

}  // namespace thinwire::p2p
