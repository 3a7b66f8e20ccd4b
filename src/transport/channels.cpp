#include "transport/channels.h"

#include <algorithm>

#include "core/bytes.h"

namespace thinwire {
namespace {

// The tags of control frames, and what their payloads hold. Lower tags are channel numbers.
constexpr std::uint32_t kCreditTag = 0x100;  // The bytes taken from each channel so far.
constexpr std::uint32_t kPingTag = 0x101;    // The sender's clock.
constexpr std::uint32_t kPongTag = 0x102;    // A ping's payload, sent back.
constexpr std::uint32_t kCloseTag = 0x103;   // The close message.
using Credit = std::array<std::uint64_t, Channels::kChannels>;

// A narrow window keeps the peers that share a link in step. With a wide window some peers run
// ahead, and the link is then left half idle while TCP speeds the others up. So a window widens
// only by the bytes that a fast link would have in flight during one round trip to that peer.
// `kMinWindow` and `max_window` count messages.
constexpr std::size_t kMinWindow = 4;
// Added to a wide channel's window.
constexpr std::size_t kWideChannelExtraBytes = std::size_t{1} << 20;
constexpr double kFastLinkBytesPerSecond = 1.25e9;
std::size_t max_window(int size) { return std::clamp(512 / size, 8, 128); }

// How many pings are sent back to back at the start, to measure the round-trip time.
constexpr std::uint64_t kInitialPings = 8;

// The bytes of window that a message uses. Even an empty message takes memory.
std::uint64_t window_cost(const Buffer& message) { return message.size() + 64; }

}  // namespace

Channels::Channels(Endpoint& endpoint)
    : loop_(*endpoint.loop),
      rank_(endpoint.rank),
      message_size_(endpoint.chunk_bytes),
      max_window_(max_window(endpoint.size) * message_size_),
      pool_(endpoint.transport->pool()),
      peers_(endpoint.size),
      transport_(std::move(endpoint.transport)) {}

void Channels::start(std::function<void()> on_change) {
  on_change_ = std::move(on_change);
  transport_->start(*this, pool_);
}

std::size_t Channels::window(int peer) const {
  // A rank's messages to itself wait for the matching messages of the farthest peer.
  if (peer == rank_) return max_window_;
  const std::chrono::duration<double> round_trip = peers_[peer].round_trip.value_or(Duration());
  const auto in_flight = static_cast<std::size_t>(round_trip.count() * kFastLinkBytesPerSecond);
  return std::min(kMinWindow * message_size_ + in_flight, max_window_);
}

bool Channels::can_send(int peer, int channel) const {
  const Channel& state = peers_[peer].channels[channel];
  if (peer == rank_) return state.received - state.taken < window(peer);
  // A message is produced only when the engine is ready for it, so that an urgent message never
  // queues behind many others.
  const std::size_t extra = channel >= kFirstWideChannel ? kWideChannelExtraBytes : 0;
  return connected(peer) && state.sent - state.acknowledged < window(peer) + extra &&
         counters(peer).queued - counters(peer).sent < 2 * message_size_;
}

void Channels::send(int peer, int channel, Buffer message) {
  Channel& state = peers_[peer].channels[channel];
  if (peer == rank_) {
    state.received += window_cost(message);
    state.inbox.push_back(std::move(message));
  } else {
    state.sent += window_cost(message);
    peers_[peer].last_send = loop_.now();
    transport_->send(peer, {static_cast<std::uint32_t>(channel), std::move(message)});
  }
}

Buffer Channels::take(int peer, int channel) {
  Channel& state = peers_[peer].channels[channel];
  Buffer message = std::move(state.inbox.front());
  state.inbox.pop_front();
  state.taken += window_cost(message);
  if (connected(peer) && state.taken - state.reported >= message_size_) send_credit(peer);
  return message;
}

void Channels::send_credit(int peer) {
  Credit credit{};
  for (int channel = 0; channel < kChannels; ++channel) {
    Channel& state = peers_[peer].channels[channel];
    credit[channel] = state.reported = state.taken;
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
  Channel& state = peers_[peer].channels[frame.tag];
  if (state.received - state.reported > max_window_ + Frame::kMaxSize) {
    return drop(peer, {"it sent more than its window"});
  }
  state.received += window_cost(frame.body);
  state.inbox.push_back(std::move(frame.body));
}

void Channels::on_control(int peer, const Frame& frame) {
  Peer& from = peers_[peer];
  const std::size_t size = frame.body.size();
  from.control_bytes += Frame::kOverhead + size;
  if (frame.tag == kCreditTag && size == sizeof(Credit)) {
    const auto credit = load<Credit>(frame.body.data());
    for (int channel = 0; channel < kChannels; ++channel) {
      from.channels[channel].acknowledged = std::min(credit[channel], from.channels[channel].sent);
    }
  } else if (frame.tag == kPingTag && size == sizeof(Duration)) {
    // A peer that pings and never reads must not make the queue grow.
    if (leaving_ || counters(peer).queued - counters(peer).sent > max_window_) return;
    transport_->send(peer, {kPongTag, frame.body});
  } else if (frame.tag == kPongTag && size == sizeof(Duration)) {
    const Duration now = loop_.now();
    from.last_answered_ping = std::clamp(load<Duration>(frame.body.data()), Duration(), now);
    const Duration round_trip = now - from.last_answered_ping;
    from.round_trip = std::min(round_trip, from.round_trip.value_or(round_trip));
    // Ping again at once, at first: the link is still idle, but the peer may have been slow to
    // answer the first pings while it was starting.
    if (++from.pongs < kInitialPings) ping(peer);
  } else if (frame.tag == kCloseTag) {
    drop(peer, {"it left", frame.body});
  } else {
    drop(peer, {"it sent a frame that makes no sense"});
  }
}

void Channels::on_activity() {
  on_change_();
  flush();  // Sends the pongs.
}

void Channels::on_closed(int peer, const std::string& why) {
  drop(peer, {why});
  on_change_();
}

std::uint64_t Channels::progress_counter() const {
  std::uint64_t total = 0;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) total += counters(peer).received - peers_[peer].control_bytes;
    for (const Channel& channel : peers_[peer].channels)
      total += channel.sent + channel.acknowledged + channel.taken;
  }
  return total;
}

void Channels::leave(const Buffer& close_message) {
  leaving_ = true;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (connected(peer)) transport_->send(peer, {kCloseTag, close_message});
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
