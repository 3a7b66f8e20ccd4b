#include "swarm/connection_pool.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

using namespace std::chrono_literals;

// Frame tags. `kIdle`, `kLeaving` and `kFull` each say why the sender is closing the connection.
enum Tag : std::uint32_t {
  kHello,
  kHeaderOnly,
  kHeader,
  kPayload,
  kPing,
  kPong,
  kIdle,
  kLeaving,
  kFull
};

constexpr std::string_view kMagic = "TWN";
constexpr std::uint8_t kVersion = 3;  // The version of the whole swarm protocol.

constexpr int kTicksPerPing = 5;
// How long one connection to a live peer may stall on a congested link, in heartbeat timeouts.
constexpr int kStallTimeoutFactor = 10;
// How long the loss of a peer is remembered, in heartbeat timeouts.
constexpr int kForgetTimeoutFactor = 10;
constexpr Duration kIdleTimeout = 60s;
constexpr Duration kLongRoundTrip = 20ms;
constexpr int kConnectionsOnLongLink = 4;

// The first message in each direction. `expected` is the peer that the dialler meant to reach.
struct Hello {
  auto fields() { return std::tie(from, expected, bulk); }

  Id from;
  std::optional<Id> expected;
  bool bulk;
};

void add(Transport::Counters& total, const Transport::Counters& delta) {
  total.sent += delta.sent;
  total.received += delta.received;
}

}  // namespace

ConnectionPool::ConnectionPool(PeerContext& context, std::unique_ptr<Network> network,
                               std::optional<int> bulk_connections, Listener& listener)
    : context_(context),
      bulk_connections_(bulk_connections),
      listener_(listener),
      network_(std::move(network)) {
  network_->start(*this, pool_);
  context_.post_every(context_.tick, [this] { check_heartbeats(); });
  context_.post_every(context_.heartbeat_timeout / 2, [this] { close_unused(); });
}

std::optional<int> ConnectionPool::route(const Contact& to, TrafficClass traffic_class) {
  if (leaving_) return std::nullopt;
  if (!to.is_dialable()) traffic_class = TrafficClass::kControl;
  if (const auto found = peers_.find(to.id); found != peers_.end()) {
    const Peer& peer = found->second;
    std::vector<int> bulk;
    for (const int id : peer.connections) {
      const PeerConnection& connection = connections_.at(id);
      if (connection.traffic_class != traffic_class) continue;
      // Control messages always take the oldest connection, which keeps them in order.
      if (traffic_class == TrafficClass::kControl) return id;
      bulk.push_back(id);
    }
    const auto load = [this](int id) { return connections_.at(id).pending_calls; };
    const int max_bulk =
        bulk_connections_.value_or(peer.round_trip > kLongRoundTrip ? kConnectionsOnLongLink : 1);
    const auto best = std::ranges::min_element(bulk, {}, load);
    if (best != bulk.end() && (load(*best) == 0 || std::ssize(bulk) >= max_bulk)) return *best;
  }
  if (!to.is_dialable()) return std::nullopt;
  return dial(to.address, to.id, traffic_class);
}

void ConnectionPool::probe(const std::string& address, ProbeCallback on_probed) {
  if (leaving_) return;
  const int id = dial(address, std::nullopt, TrafficClass::kControl);
  connections_.at(id).on_probed = std::move(on_probed);
}

int ConnectionPool::dial(const std::string& address, const std::optional<Id>& peer,
                         TrafficClass traffic_class) {
  const int id = network_->dial(address);
  connections_[id] = {.peer = peer,
                      .traffic_class = traffic_class,
                      .dialled = true,
                      .opened_at = context_.now(),
                      .last_used = context_.now()};
  if (peer) peers_[*peer].connections.insert(id);
  send_hello(id, peer, traffic_class);
  return id;
}

void ConnectionPool::send_hello(int connection, const std::optional<Id>& expected,
                                TrafficClass traffic_class) {
  const Hello hello{context_.id(), expected, traffic_class == TrafficClass::kBulk};
  send_frame(connection, kHello, cat(kMagic, pack(kVersion), pack(hello)));
}

void ConnectionPool::send_frame(int connection, std::uint32_t tag, std::string_view bytes) {
  network_->send(connection, {tag, pool_.copy(bytes_of(bytes))});
  network_->flush();
}

// If the send queue is over its limit, the connection takes no more frames and is closed soon.
bool ConnectionPool::has_overflowed(int connection) {
  bool& overflowed = connections_.at(connection).overflowed;
  const Transport::Counters bytes = network_->counters(connection);
  if (overflowed || bytes.queued - bytes.sent <= kMaxQueuedBytes) return overflowed;
  context_.post([this, connection] {
    on_closed(connection, "over 256 MiB are waiting for it to read them");
  });
  return overflowed = true;
}

void ConnectionPool::send(int connection, const RpcMessage& message) {
  if (!connections_.contains(connection) || has_overflowed(connection)) return;
  if (message.payload.size() == 0) return send_frame(connection, kHeaderOnly, message.header);
  network_->send(connection, {kHeader, pool_.copy(bytes_of(message.header))});
  network_->send(connection, {kPayload, message.payload});
  network_->flush();
}

void ConnectionPool::add_pending(int connection, int delta) {
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return;
  found->second.pending_calls += delta;
  found->second.last_used = context_.now();
  monitored_.insert(found->second.peer.value());
}

void ConnectionPool::on_frame(int id, Frame frame) {
  PeerConnection& connection = connections_[id];
  if (!connection.hello_received) return on_hello(id, frame);
  const std::string_view text = text_of(frame.body.bytes());
  switch (frame.tag) {
    case kHeader:
      connection.header = text;
      return;
    case kHeaderOnly:
      connection.last_used = context_.now();
      return listener_.on_message(id, {std::string(text)});
    case kPayload:
      connection.last_used = context_.now();
      return listener_.on_message(id, {std::exchange(connection.header, {}), frame.body});
    case kPing:
      connection.last_used = context_.now();
      if (!has_overflowed(id)) send_frame(id, kPong, "");
      return;
    case kPong:
      return;
    case kIdle:
      return disconnect(id, "it closed an idle connection");
    case kLeaving:  // The peer's other connections stay open, as they may still carry responses.
      mark_lost(*connection.peer, /*left=*/true);
      return disconnect(id, "it left");
    default:
      return on_closed(id, "it sent a frame of an unknown kind");
  }
}

void ConnectionPool::on_hello(int id, const Frame& frame) {
  PeerConnection& connection = connections_.at(id);
  const bool too_many = !connection.dialled && connections_.size() > kMaxConnections;
  if (too_many) send_frame(id, kFull, "");
  if (too_many || frame.tag == kFull)
    return disconnect(id, cat("it has its limit of ", kMaxConnections, " connections"));
  Hello hello{};
  try {
    ByteReader reader(frame.body.bytes(), "greeting");
    if (!connection.dialled) send_hello(id, std::nullopt, TrafficClass::kControl);
    reader.expect_format(kMagic, kVersion);
    hello = get<Hello>(reader);
  } catch (const DecodeError& error) {
    return on_closed(id, error.what());
  }
  if (leaving_ && !connection.dialled) return disconnect(id, "");
  if (hello.expected.value_or(context_.id()) != context_.id() ||
      connection.peer.value_or(hello.from) != hello.from) {
    return on_closed(id, "another peer has its address now");
  }

  Peer& peer = peers_[hello.from];
  if (connection.dialled) {  // TCP, TLS and the hello take one round trip each.
    const Duration round_trip = (context_.now() - connection.opened_at) / 3;
    peer.round_trip = std::min(peer.round_trip.value_or(round_trip), round_trip);
  } else if (hello.bulk) {
    connection.traffic_class = TrafficClass::kBulk;
  }
  connection.peer = hello.from;
  connection.hello_received = true;
  connection.last_used = context_.now();
  peer.connections.insert(id);
  lost_at_.erase(hello.from);
  // A connection that was dialled during an outage would hold up its calls until TCP's next
  // retransmission, which may be far off.
  for (const int other : std::set(peer.connections)) {
    const PeerConnection& stale = connections_.at(other);
    const Duration due = context_.heartbeat_interval + 4 * peer.round_trip.value_or(Duration());
    if (!stale.hello_received && stale.traffic_class == TrafficClass::kControl &&
        context_.now() - stale.opened_at > due)
      disconnect(other, "dialling it took too long");
  }
  if (const ProbeCallback on_probed = std::exchange(connection.on_probed, {}))
    on_probed(hello.from, "");
}

void ConnectionPool::on_closed(int connection, const std::string& reason) {
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return;
  const std::optional<Id> peer = found->second.peer;
  peer && !leaving_ ? declare_lost(*peer, reason) : disconnect(connection, reason);
}

void ConnectionPool::declare_lost(const Id& peer, const std::string& reason) {
  mark_lost(peer, /*left=*/false);
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  for (const int connection : std::set(found->second.connections)) disconnect(connection, reason);
}

void ConnectionPool::mark_lost(const Id& peer, bool left) {
  if (peer == context_.id()) return;
  lost_at_[peer] = context_.now();
  listener_.on_lost(peer, left);
}

std::optional<Duration> ConnectionPool::lost_at(const Id& peer) const {
  const auto found = lost_at_.find(peer);
  return found == lost_at_.end() ? std::nullopt : std::optional(found->second);
}

void ConnectionPool::disconnect(int id, const std::string& reason) {
  const auto entry = connections_.extract(id);
  const PeerConnection& connection = entry.mapped();
  add(closed_traffic_[connection.traffic_class], network_->counters(id));
  network_->disconnect(id);
  if (connection.peer) {
    peers_[*connection.peer].connections.erase(id);
    if (peers_[*connection.peer].connections.empty()) peers_.erase(*connection.peer);
  }
  // The callback is deferred, so that it cannot pick another connection that is about to be closed.
  context_.post([this, id, reason, on_probed = connection.on_probed] {
    on_probed ? on_probed(std::nullopt, reason) : listener_.on_disconnected(id, reason);
  });
}

// Silence is counted in ticks and not by the clock, so that a process that was suspended does not
// declare its peers lost when it resumes.
void ConnectionPool::check_heartbeats() {
  for (const Id& id : std::set(monitored_)) {
    const auto found = peers_.find(id);
    const auto has_pending_calls = [this](int connection) {
      return connections_.at(connection).pending_calls > 0;
    };
    if (found != peers_.end() &&
        std::ranges::any_of(found->second.connections, has_pending_calls)) {
      if (const auto reason = check_peer(found->second)) declare_lost(id, *reason);
      continue;
    }
    if (found != peers_.end()) found->second.silent_ticks = 0;
    monitored_.erase(id);
  }
}

// Closes connections that are idle or never got a hello, and forgets old losses.
void ConnectionPool::close_unused() {
  std::vector<int> unused;
  for (auto& [id, connection] : connections_) {
    if (!connection.peer && context_.now() - connection.opened_at > context_.heartbeat_timeout)
      unused.push_back(id);
    if (connection.peer && connection.pending_calls == 0 &&
        context_.now() - connection.last_used > kIdleTimeout) {
      send_frame(id, kIdle, "");
      unused.push_back(id);
    }
  }
  for (const int id : unused) disconnect(id, "it does not answer");
  std::erase_if(lost_at_, [this](const auto& entry) {
    return context_.now() - entry.second > kForgetTimeoutFactor * context_.heartbeat_timeout;
  });
}

// Runs one tick of the heartbeat check. Returns the reason if the peer is lost.
std::optional<std::string> ConnectionPool::check_peer(Peer& peer) {
  ++peer.silent_ticks;
  for (const int id : peer.connections) {
    PeerConnection& connection = connections_.at(id);
    const Transport::Counters now = network_->counters(id);
    const Transport::Counters before = std::exchange(connection.last_counters, now);
    if (now.heard != before.heard) peer.silent_ticks = 0;
    // While the send queue drains, a ping would only wait behind the queued data.
    const bool draining = now.sent != before.sent && now.sent < now.queued;
    const bool alive = connection.pending_calls == 0 || draining || now.heard != before.heard;
    connection.silent_ticks = alive ? 0 : connection.silent_ticks + 1;
    if (connection.silent_ticks % kTicksPerPing == kTicksPerPing - 1) send_frame(id, kPing, "");
    if (connection.silent_ticks * context_.tick > kStallTimeoutFactor * context_.heartbeat_timeout)
      return "a connection to it is stuck";
  }
  if (peer.silent_ticks * context_.tick < context_.heartbeat_timeout) return std::nullopt;
  return cat("it has been silent for ", describe(context_.heartbeat_timeout));
}

Transport::Counters ConnectionPool::traffic(std::optional<TrafficClass> traffic_class) const {
  Transport::Counters total;
  for (const auto& [closed_class, counters] : closed_traffic_) {
    if (!traffic_class || closed_class == traffic_class) add(total, counters);
  }
  for (const auto& [id, connection] : connections_) {
    if (!traffic_class || connection.traffic_class == traffic_class)
      add(total, network_->counters(id));
  }
  return total;
}

void ConnectionPool::leave() {
  leaving_ = true;
  for (const auto& [id, connection] : connections_) send_frame(id, kLeaving, "");
}

}  // namespace thinwire::p2p
