#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Ordered queues of messages to and from every rank, this one included, over any engine.
///
/// A sender may be at most a window ahead of what its receiver has taken. So memory stays bounded
/// although the connection is always being read, and a full lane never holds up another lane or a
/// heartbeat. All calls happen on the event loop.
class Channels final : Transport::Receiver {
 public:
  static constexpr int kChannels = 9;
  /// Those from here on are for larger messages, and have wider windows.
  static constexpr int kFirstWideChannel = 7;

  /// How a peer went. Messages that came before it are still there to take.
  struct Departure {
    std::string why;
    std::optional<Buffer> close_message;  ///< What it passed to `leave`, if it did.
  };

  explicit Channels(Endpoint& endpoint);

  /// `on_change` is called whenever an answer below may have changed.
  void start(std::function<void()> on_change);
  /// Queues a heartbeat, which the peer's event loop answers.
  void ping(int peer);

  const BufferPool& pool() const { return pool_; }

  bool can_send(int peer, int lane) const;
  void send(int peer, int lane, Buffer message);
  void flush() { transport_->flush(); }

  std::size_t available(int peer, int lane) const { return peers_[peer].lanes[lane].inbox.size(); }
  Buffer take(int peer, int lane);

  bool connected(int peer) const { return peer != rank_ && !peers_[peer].departure; }
  /// Whether the peer has answered a heartbeat that followed the last message to it.
  bool has_received_all(int peer) const { return peers_[peer].answered > peers_[peer].last_send; }
  const std::optional<Departure>& departure(int peer) const { return peers_[peer].departure; }
  Transport::Counters counters(int peer) const { return transport_->counters(peer); }
  /// Changes whenever messages move, even in part. Heartbeats do not count.
  std::uint64_t progress_counter() const;

  /// Sends a last message. Each peer answers by closing, which shows that it has everything.
  void leave(const Buffer& close_message);
  void disconnect(int peer, const std::string& why) { drop(peer, {why}); }
  void disconnect_all();
  bool alone() const;

 private:
  // All but the inbox are running totals of bytes.
  struct Lane {
    std::uint64_t sent = 0;
    std::uint64_t acknowledged = 0;
    std::deque<Buffer> inbox;
    std::uint64_t received = 0;
    std::uint64_t taken = 0;
    std::uint64_t reported = 0;
  };

  struct Peer {
    std::array<Lane, kChannels> lanes;
    std::optional<Duration> round_trip;  // The shortest seen.
    std::uint64_t pongs = 0;
    std::uint64_t control_bytes = 0;
    Duration last_send = Duration::min();
    Duration answered{};  // When the last heartbeat that has come back was sent.
    std::optional<Departure> departure;
  };

  void on_frame(int peer, Frame frame) override;
  void on_activity() override;
  void on_closed(int peer, const std::string& why) override;

  std::size_t window(int peer) const;
  void on_control(int peer, const Frame& frame);
  void send_credit(int peer);
  void drop(int peer, Departure departure);

  const EventLoop& loop_;
  int rank_;
  std::size_t message_size_;  // The usual one, by which windows are measured.
  std::size_t widest_window_;
  BufferPool pool_;
  std::vector<Peer> peers_;
  std::function<void()> on_change_;
  bool leaving_ = false;
  std::unique_ptr<Transport> transport_;
};

}  // namespace thinwire
