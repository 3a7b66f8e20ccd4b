#include "transport/channels.h"

#include <algorithm>

#include "core/bytes.h"

namespace thinwire {
namespace {

// Tags below these are lanes.
constexpr std::uint32_t kCreditTag = 0x100;  // The bytes taken from each lane so far.
constexpr std::uint32_t kPingTag = 0x101;    // The sender's clock.
constexpr std::uint32_t kPongTag = 0x102;    // A ping's body, sent back.
constexpr std::uint32_t kFarewellTag = 0x103;
using Credit = std::array<std::uint64_t, Channels::kChannels>;

// In messages. A narrow window keeps the peers that share a link in step; with a wide one some run
// ahead, and the link is then left half idle while TCP speeds the others up. So a window widens
// only by what a fast link would hold in flight over the distance to that peer.
constexpr std::size_t kNarrowestWindow = 4;
constexpr std::size_t kWideLaneExtra = std::size_t{1} << 20;
constexpr double kFastLinkBytesPerSecond = 1.25e9;
std::size_t widest_window(int size) { return std::clamp(512 / size, 8, 128); }

constexpr std::uint64_t kFirstPings = 8;

// Even an empty message takes memory.
std::uint64_t cost(const Buffer& message) { return message.size() + 64; }

}  // namespace

Channels::Channels(Endpoint& endpoint)
    : loop_(*endpoint.loop),
      rank_(endpoint.rank),
      message_size_(endpoint.chunk_bytes),
      widest_window_(widest_window(endpoint.size) * message_size_),
      pool_(endpoint.transport->pool()),
      peers_(endpoint.size),
      transport_(std::move(endpoint.transport)) {}

void Channels::start(std::function<void()> on_change) {
  on_change_ = std::move(on_change);
  transport_->start(*this, pool_);
}

std::size_t Channels::window(int peer) const {
  if (peer == rank_) return widest_window_;  // What waits here is waiting for the farthest peer.
  const std::chrono::duration<double> distance = peers_[peer].round_trip.value_or(Duration());
  const auto in_flight = static_cast<std::size_t>(distance.count() * kFastLinkBytesPerSecond);
  return std::min(kNarrowestWindow * message_size_ + in_flight, widest_window_);
}

bool Channels::can_send(int peer, int lane) const {
  const Lane& state = peers_[peer].lanes[lane];
  if (peer == rank_) return state.received - state.taken < window(peer);
  // Messages are made only as the engine takes them, so that nothing urgent queues behind many.
  const std::size_t more = lane >= kFirstWideChannel ? kWideLaneExtra : 0;
  return connected(peer) && state.sent - state.acknowledged < window(peer) + more &&
         counters(peer).queued - counters(peer).sent < 2 * message_size_;
}

void Channels::send(int peer, int lane, Buffer message) {
  Lane& state = peers_[peer].lanes[lane];
  if (peer == rank_) {
    state.received += cost(message);
    state.inbox.push_back(std::move(message));
  } else {
    state.sent += cost(message);
    peers_[peer].last_send = loop_.now();
    transport_->send(peer, {static_cast<std::uint32_t>(lane), std::move(message)});
  }
}

Buffer Channels::take(int peer, int lane) {
  Lane& state = peers_[peer].lanes[lane];
  Buffer message = std::move(state.inbox.front());
  state.inbox.pop_front();
  state.taken += cost(message);
  if (connected(peer) && state.taken - state.reported >= message_size_) send_credit(peer);
  return message;
}

void Channels::send_credit(int peer) {
  Credit credit{};
  for (int lane = 0; lane < kChannels; ++lane) {
    Lane& state = peers_[peer].lanes[lane];
    credit[lane] = state.reported = state.taken;
  }
  transport_->send(peer, {kCreditTag, pool_.copy(std::as_bytes(std::span(credit)))});
}

void Channels::ping(int peer) {
  if (leaving_) return;
  const Duration now = loop_.now();
  transport_->send(peer, {kPingTag, pool_.copy(std::as_bytes(std::span(&now, 1)))});
}

void Channels::on_frame(int peer, Frame frame) {
  if (frame.tag >= kChannels) return on_control(peer, frame);
  Lane& state = peers_[peer].lanes[frame.tag];
  if (state.received - state.reported > widest_window_ + Frame::kMaxSize) {
    return drop(peer, {"it sent more than its window"});
  }
  state.received += cost(frame.body);
  state.inbox.push_back(std::move(frame.body));
}

void Channels::on_control(int peer, const Frame& frame) {
  Peer& from = peers_[peer];
  const std::size_t size = frame.body.size();
  from.control_bytes += Frame::kOverhead + size;
  if (frame.tag == kCreditTag && size == sizeof(Credit)) {
    const auto credit = load<Credit>(frame.body.data());
    for (int lane = 0; lane < kChannels; ++lane) {
      from.lanes[lane].acknowledged = std::min(credit[lane], from.lanes[lane].sent);
    }
  } else if (frame.tag == kPingTag && size == sizeof(Duration)) {
    // A peer that pings and never reads must not make the queue grow.
    if (leaving_ || counters(peer).queued - counters(peer).sent > widest_window_) return;
    transport_->send(peer, {kPongTag, frame.body});
  } else if (frame.tag == kPongTag && size == sizeof(Duration)) {
    const Duration now = loop_.now();
    from.answered = std::clamp(load<Duration>(frame.body.data()), Duration(), now);
    const Duration trip = now - from.answered;
    from.round_trip = std::min(trip, from.round_trip.value_or(trip));
    // A quick series at first: the link is still idle, but the peer may have been slow to start.
    if (++from.pongs < kFirstPings) ping(peer);
  } else if (frame.tag == kFarewellTag) {
    drop(peer, {"it left", frame.body});
  } else {
    drop(peer, {"it sent a frame that makes no sense"});
  }
}

void Channels::on_activity() {
  on_change_();
  flush();  // Answers to pings.
}

void Channels::on_closed(int peer, const std::string& why) {
  drop(peer, {why});
  on_change_();
}

std::uint64_t Channels::progress_counter() const {
  std::uint64_t total = 0;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) total += counters(peer).received - peers_[peer].control_bytes;
    for (const Lane& lane : peers_[peer].lanes) total += lane.sent + lane.acknowledged + lane.taken;
  }
  return total;
}

void Channels::leave(const Buffer& close_message) {
  leaving_ = true;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (connected(peer)) transport_->send(peer, {kFarewellTag, close_message});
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
