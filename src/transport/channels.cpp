#include "transport/channels.h"

#include "core/bytes.h"

namespace thinwire {
namespace {

// Tags below these are lanes. A status is both heartbeat and credit: the bytes taken from each
// lane.
constexpr std::uint32_t kStatusTag = 0x100;
constexpr std::uint32_t kFarewellTag = 0x101;
using Status = std::array<std::uint64_t, Channels::kLanes>;

// Even an empty message takes memory.
std::uint64_t cost(const Buffer& message) { return message.size() + 64; }

}  // namespace

Channels::Channels(int rank, int size, std::unique_ptr<Transport> transport, const Options& options)
    : rank_(rank), options_(options), peers_(size), transport_(std::move(transport)) {}

void Channels::start(std::function<void()> on_change) {
  on_change_ = std::move(on_change);
  transport_->start(*this, pool_);
}

bool Channels::can_send(int peer, int lane) const {
  const Lane& state = peers_[peer].lanes[lane];
  if (peer == rank_) return state.received - state.taken < options_.window;
  return connected(peer) && state.sent - state.acknowledged < options_.window &&
         counters(peer).queued - counters(peer).sent < options_.backlog;
}

void Channels::send(int peer, int lane, Buffer message) {
  Lane& state = peers_[peer].lanes[lane];
  if (peer == rank_) {
    state.received += cost(message);
    state.inbox.push_back(std::move(message));
  } else {
    state.sent += cost(message);
    transport_->send(peer, {static_cast<std::uint32_t>(lane), std::move(message)});
  }
}

Buffer Channels::take(int peer, int lane) {
  Lane& state = peers_[peer].lanes[lane];
  Buffer message = std::move(state.inbox.front());
  state.inbox.pop_front();
  state.taken += cost(message);
  if (connected(peer) && state.taken - state.reported >= options_.window / 4) send_status(peer);
  return message;
}

void Channels::send_status(int peer) {
  Status status{};
  for (int lane = 0; lane < kLanes; ++lane) {
    Lane& state = peers_[peer].lanes[lane];
    status[lane] = state.reported = state.taken;
  }
  transport_->send(peer, {kStatusTag, pool_.copy(std::as_bytes(std::span(status)))});
}

void Channels::on_frame(int peer, Frame frame) {
  Peer& from = peers_[peer];
  if (frame.tag < kLanes) {
    Lane& state = from.lanes[frame.tag];
    if (state.received - state.reported > options_.window + Frame::kMaxSize) {
      return drop(peer, {"it sent more than its window"});
    }
    state.received += cost(frame.body);
    state.inbox.push_back(std::move(frame.body));
  } else if (frame.tag == kStatusTag && frame.body.size() == sizeof(Status)) {
    from.status_bytes += Frame::kOverhead + sizeof(Status);
    const auto status = load<Status>(frame.body.data());
    for (int lane = 0; lane < kLanes; ++lane) {
      from.lanes[lane].acknowledged = std::min(status[lane], from.lanes[lane].sent);
    }
  } else if (frame.tag == kFarewellTag) {
    drop(peer, {"it left", std::move(frame.body)});
  } else {
    drop(peer, {"it sent a frame that makes no sense"});
  }
}

void Channels::on_closed(int peer, const std::string& why) {
  drop(peer, {why});
  on_change_();
}

void Channels::heartbeat() {
  // Silence is counted in our own beats, not by the clock: if this process was itself stopped for a
  // while, that is not held against the others.
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (!connected(peer)) continue;
    Peer& state = peers_[peer];
    const std::uint64_t received = counters(peer).received;
    state.silent_beats = received == state.heard ? state.silent_beats + 1 : 0;
    state.heard = received;
    if (state.silent_beats >= kBeatsPerTimeout) {
      drop(peer, {cat("it has been silent for ", describe(options_.heartbeat_timeout))});
    } else if (!leaving_) {
      send_status(peer);
    }
  }
  flush();
  on_change_();
}

std::uint64_t Channels::odometer() const {
  std::uint64_t total = 0;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) total += counters(peer).received - peers_[peer].status_bytes;
    for (const Lane& lane : peers_[peer].lanes) total += lane.sent + lane.acknowledged + lane.taken;
  }
  return total;
}

void Channels::leave(const Buffer& farewell) {
  leaving_ = true;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (connected(peer)) transport_->send(peer, {kFarewellTag, farewell});
  }
  flush();
}

void Channels::disconnect_all() {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (connected(peer)) drop(peer, {"this rank left"});
  }
}

bool Channels::alone() const {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (connected(peer)) return false;
  }
  return true;
}

void Channels::drop(int peer, Departure departure) {
  peers_[peer].departure = std::move(departure);
  transport_->disconnect(peer);
}

}  // namespace thinwire
